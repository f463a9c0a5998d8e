"""Grows a region of pointwise steps from a product, and replaces it with one fused node."""
