"""Fuses a product with a softmax or a loss, which need whole rows of it."""
