"""Draws graphs before and after the pass: `sketch` -> `boxes` -> `folding` -> `captions` -> `svg`."""
