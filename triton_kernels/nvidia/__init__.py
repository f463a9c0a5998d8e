"""The kernels for NVIDIA's Hopper GPUs."""
