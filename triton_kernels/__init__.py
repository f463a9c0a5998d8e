"""The Triton kernels, the epilogue code they run, and how they are chosen and launched.

`launch`, `choice` and `tuning` are the way in. None of them imports Triton before a kernel is needed.
"""
