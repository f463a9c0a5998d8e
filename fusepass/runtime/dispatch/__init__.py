"""Decides which algorithm runs a product, by a heuristic or by timing. docs/choosing.md has the rules."""
