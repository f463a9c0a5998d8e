"""The kernels for NVIDIA's Hopper cards."""
