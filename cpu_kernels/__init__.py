"""Fused products in C++: the kernels in `source/`, and what prints, compiles and calls them."""
