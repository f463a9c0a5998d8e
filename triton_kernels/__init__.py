"""The Triton kernels, the epilogue code they run, and how they are chosen and launched.

`choice`, `plans`, `tuning` and `user_check` are the way in. Only `plans` imports Triton at once.
"""
