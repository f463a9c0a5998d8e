"""Runs a loss in chunks, so that its logits never exist all at once."""
