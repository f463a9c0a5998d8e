"""Recognises activations and their gradients in any spelling."""
