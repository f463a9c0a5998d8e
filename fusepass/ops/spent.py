"""Which tiles that generated code has finished with may really be overwritten. Only a call can tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusepass._torch import is_only_view


def free_sides(side: Sequence[torch.Tensor], spent: dict[int, torch.Tensor]) -> tuple[int, ...]:
    """Those of the positions in `spent` whose memory a result may take."""
    # Inductor takes two saved tensors for two buffers even if they are views of one.
    free = [at for at, buffer in spent.items() if is_only_view(side[at], buffer)]
    return tuple([at for at in free if not _is_foreign(side[at])])


def _is_foreign(x: torch.Tensor) -> bool:
    if not x.is_cuda:  # on a card, torch counts all memory as shared
        return x.is_shared()
    # Inductor's CUDA graphs keep for good an output that lies outside their pool, as an offloaded tile does.
    # Its address then never comes back, so each step would record one more graph and keep one more tile.
    return torch.cuda.is_current_stream_capturing() and not _is_in_capture_pool(x)


def _is_in_capture_pool(x: torch.Tensor) -> bool:
    if torch.cuda.get_allocator_backend() != "native":  # only that one takes snapshots
        return False
    fresh = x.new_empty(1)  # torch has no call that names the pool in use
    segments = torch.cuda.memory_snapshot(include_traces=False)
    return _pools(x, segments) == _pools(fresh, segments)


def _pools(x: torch.Tensor, segments: list[dict[str, Any]]) -> list[tuple[int, int]]:
    address = x.data_ptr()
    return [
        each["segment_pool_id"] for each in segments if 0 <= address - each["address"] < each["total_size"]
    ]
