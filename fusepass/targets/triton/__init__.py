"""GPUs, and Triton's interpreter."""
