"""The kernels for any GPU, and how all kernels are launched."""
