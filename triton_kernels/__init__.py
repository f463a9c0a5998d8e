"""The Triton kernels, the epilogue code that they run, and their launching."""
