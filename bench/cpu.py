"""All that is special to measuring on a CPU."""

import itertools
import os
from collections.abc import Callable

import torch

from fusepass.benchmark.contenders import onednn_runs
from fusepass.cpu_kernels.machine import NATIVE

# ATen, MKL and oneDNN each read their own variable as they load. Inductor and fusepass follow ATen.
HELD_TO = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
}
_ARITHMETIC = {"bf16": NATIVE[torch.bfloat16], "fp16": NATIVE[torch.float16]}
_INT8 = "avx_vnni", "avx512_vnni", "amx_int8", "dot"


def describe() -> dict[str, str]:
    has = {} if "ONEDNN_MAX_CPU_ISA" in os.environ else torch.cpu.get_capabilities()
    return {
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "16-bit instructions": " and ".join(filter(_has_arithmetic, _ARITHMETIC)) or "none",
        "int8 instructions": " and ".join(filter(has.get, _INT8)) or "none",
        "threads": str(torch.get_num_threads()),
    }


def _has_arithmetic(dtype: str) -> bool:
    """Torch's products reach these instructions through oneDNN, which may be held to older ones."""
    return any(map(torch.cpu.get_capabilities().get, _ARITHMETIC[dtype])) and onednn_runs(dtype)


def peak_bytes(run: Callable[[], object]) -> int:
    """Of torch's allocations, above what was held before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    return peak_of(profile)


def peak_of(profile: torch.autograd.profiler.profile) -> int:
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes, initial=0))
