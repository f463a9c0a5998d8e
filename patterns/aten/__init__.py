"""Reads ATen nodes: products, pointwise steps, views, softmaxes and losses."""
