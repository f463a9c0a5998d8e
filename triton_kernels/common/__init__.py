"""The kernels for any card, and how all kernels are launched."""
