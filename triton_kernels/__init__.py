"""The Triton kernels, the epilogue code they run, and how they are chosen and launched.

`launch`, `choice`, `tuning` and `user_check` are the way in. None imports Triton before it is needed.
"""
