"""A group of gloo processes on loopback that stays up for many checks."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

TIMEOUT = 240  # seconds


@contextlib.contextmanager
def group(size, folder):
    """Gives `run(function, *args)`, which calls the function on every rank and returns each result."""
    context = multiprocessing.get_context("forkserver")
    # Imported once, and not once for each rank.
    context.set_forkserver_preload(["torch.distributed.tensor", "torch._inductor.compile_fx", "fusepass"])
    with contextlib.ExitStack() as stack:
        # Inductor's import would start CUDA, which a forked process cannot use.
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            pools = [stack.enter_context(context.Pool(1)) for _ in range(size)]

        def results(jobs):
            return [job.get(TIMEOUT) for job in jobs]

        results([pool.apply_async(_join, (rank, size, folder)) for rank, pool in enumerate(pools)])
        yield lambda function, *args: results([pool.apply_async(_call, (function, args)) for pool in pools])


@functools.cache
def mesh_of(*shape):
    """A mesh of this shape. If it is smaller than the group, the other ranks make up copies of it."""
    names = tuple(f"dim{index}" for index in range(len(shape)))
    copies = dist.get_world_size() // torch.Size(shape).numel()
    return init_device_mesh("cpu", (copies, *shape), mesh_dim_names=("copies", *names))[names]


def _join(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1  # a pool's worker may not start processes of its own
    torch._inductor.config.cpp.vec_isa_ok = False  # probing the CPU takes longer than the tests
    timeout = datetime.timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)


def _call(function, args):
    torch.manual_seed(0)
    torch.compiler.reset()
    return function(*args)
