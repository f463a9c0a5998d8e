"""What the kernels need to know of this CPU."""

import enum
import functools
import platform
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fusepass._compat import _torch
from fusepass.runtime import settings


class Vectors(NamedTuple):
    """An instruction set, and the tile of sums that fits its registers."""

    name: str
    flags: tuple[str, ...]
    lanes: int
    tile_lines: int
    tile_strips: int


_X86 = "-mavx2", "-mfma", "-mf16c"
AVX2 = Vectors("AVX2", _X86, 8, 6, 2)
AVX512 = Vectors("AVX-512", (*_X86, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"), 16, 8, 3)
NEON = Vectors("NEON", (), 4, 8, 3)

# The instructions with which PyTorch multiplies each dtype without widening it.
NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_SMALLEST_L2 = 2**18


class Unit(enum.Enum):
    """What does the arithmetic of `tiles`. Each value is its type in source/."""

    VECTOR = "OnVectors<Floats>"
    DOT = "OnVectors<Pairs>"  # AVX-512's dot product of pairs of bf16
    AMX = "OnAmx<Pairs>"
    SHORTS = "OnVectors<Shorts>"  # int8, widened to 16 bits
    VNNI = "OnVectors<Vnni>"
    ARM_DOT = "OnVectors<ArmDot>"
    AMX_INT8 = "OnAmx<Quads>"


class Machine(NamedTuple):
    vectors: Vectors
    l2_bytes: int
    native_dtypes: tuple[torch.dtype, ...]
    # PyTorch multiplies fp32 with MKL, which is tuned for Intel's CPUs and not for AMD's.
    has_slow_library: bool
    bf16_unit: Unit = Unit.VECTOR
    library_lacks_vectors: bool = False  # on AMD's CPUs, MKL also leaves AVX-512 unused
    int8_unit: Unit = Unit.SHORTS

    def unit_for(self, dtype: torch.dtype) -> Unit:
        return {torch.bfloat16: self.bf16_unit, torch.int8: self.int8_unit}.get(dtype, Unit.VECTOR)

    def instructions(self, unit: Unit) -> list[str]:
        """Those that a kernel on this unit needs and that not every CPU of its family has, in GCC's words."""
        own = {
            Unit.DOT: ["avx512bf16"],
            Unit.AMX: ["amx-bf16"],
            Unit.VNNI: ["avx512vnni" if self.vectors.lanes == 16 else "avxvnni"],
            Unit.ARM_DOT: ["dotprod"],
            Unit.AMX_INT8: ["amx-int8"],
        }.get(unit, [])
        return [flag.removeprefix("-m") for flag in self.vectors.flags if flag.startswith("-mavx")] + own

    def multiplies_in_16_bits(self, dtype: torch.dtype) -> bool:
        """Then PyTorch's product is several times as fast as any in fp32."""
        narrowed = dtype == torch.float32 and settings.allows_bf16()
        return (torch.bfloat16 if narrowed else dtype) in self.native_dtypes


@functools.cache
def this_machine() -> Machine | None:
    """None if there are no kernels for it. ATEN_CPU_CAPABILITY holds them back as it does PyTorch's."""
    by_capability = {"AVX2": AVX2, "AVX512": AVX512}.get(torch.backends.cpu.get_cpu_capability())
    vectors = NEON if platform.machine() in ("aarch64", "arm64") else by_capability
    if vectors is None:
        return None
    facts = torch.cpu.get_capabilities()
    native = [dtype for dtype, names in NATIVE.items() if vectors != AVX2 and any(map(facts.get, names))]
    slow = bool(facts.get("sse4a")) and torch.backends.mkl.is_available()  # only AMD has SSE4a
    unit = _bf16_unit(facts) if vectors == AVX512 else Unit.VECTOR
    l2_bytes = max(facts.get("l2_cache_size", 0), _SMALLEST_L2)
    return Machine(
        vectors, l2_bytes, tuple(native), slow, unit, slow and vectors == AVX512, _int8_unit(facts, vectors)
    )


def _bf16_unit(facts: Mapping[str, Any]) -> Unit:
    if facts.get("amx_bf16") and _torch.may_use_amx():
        return Unit.AMX
    return Unit.DOT if facts.get("avx512_bf16") else Unit.VECTOR


def _int8_unit(facts: Mapping[str, Any], vectors: Vectors) -> Unit:
    if vectors == AVX512 and facts.get("amx_int8") and _torch.may_use_amx():
        return Unit.AMX_INT8
    fact, unit = {
        AVX512: ("avx512_vnni", Unit.VNNI),
        AVX2: ("avx_vnni", Unit.VNNI),
        NEON: ("dot", Unit.ARM_DOT),
    }[vectors]
    return unit if facts.get(fact) else Unit.SHORTS
