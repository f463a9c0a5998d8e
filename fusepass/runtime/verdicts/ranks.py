"""Lets the ranks of a job agree: the first value that any of them offers for a key holds for all.

It goes through the job's key-value store, and no rank waits for another. So ranks may compile different
graphs, in any order, or none.
"""

import warnings

import torch.distributed as dist

from fusepass._compat import _torch


def is_job() -> bool:
    started = dist.is_available() and dist.is_initialized()
    # An MPI job has no store.
    return started and dist.get_world_size() > 1 and dist.get_backend() not in ("fake", "mpi")


def agreed(key: str, offer: str = "") -> str:
    """With no offer it only asks, and the answer is empty if no rank has made one."""
    if not is_job():
        return offer
    store, key = _torch.default_store(), f"fusepass/{key}"
    try:
        if not offer:
            return store.get(key).decode() if store.check([key]) else ""
        return store.compare_set(key, "", offer).decode()
    except dist.DistError as error:  # as when the rank that served the store has finished
        warnings.warn(f"fusepass cannot reach the other ranks, so it chooses alone: {error}", stacklevel=1)
        return offer
