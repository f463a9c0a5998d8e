"""Cards, and Triton's interpreter."""
