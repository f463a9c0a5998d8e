"""Rewrites copies of exported programs."""
