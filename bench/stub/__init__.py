"""A stand-in for an H100, on which everything on the host's side is real and no kernel computes anything.

Torch's allocator and autograd, Inductor, Triton's compiler and every launcher run as they do with a GPU.
That shows what a step allocates, launches and costs the CPU. It shows neither results nor speed.
"""
