"""Steps that take more than one Triton call, or that the interpreter lacks or gets wrong.

The interpreter has no inline assembly and no libdevice. It holds bf16 as raw bits, which it multiplies as
integers, and it truncates when it casts to bf16.

Inline PTX must stay behind `is_cuda`. For another GPU, Triton prints an error and still returns a kernel.
"""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusepass._compat._triton import is_cuda
from fusepass.runtime.settings import interpreting

INTERPRETED = tl.constexpr(interpreting())
_TWICE_LOG2_E = tl.constexpr(2 * math.log2(math.e))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """A stored value as an epilogue computes with it: fp32 or bool."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.uint8:  # TMA moves bools as bytes
        x = x != 0
    elif x.dtype != tl.int1:
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        x = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a, b = (a, b) if a.dtype == tl.int8 else (widen(a), widen(b))
    elif PRECISION == "tf32":
        a, b = _nearest_tf32(a), _nearest_tf32(b)
    return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    # Tensor cores truncate, which nearly triples the error. cuBLAS rounds too.
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def uniform(seed: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Inductor's random numbers. The interpreter has a CPU's tensors, for which it draws other ones."""
    if INTERPRETED:
        bits = tl.randint(seed & 0xFFFFFFFF, offsets)
        x = tl.uint_to_uniform_float(bits & 0x7FFFFFFF)
    else:
        x = tl.rand(seed, offsets)
    return x


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        x = tl.where(tl.abs(x) < 1e-8, x, (tl.exp(x.to(tl.float64)) - 1).to(tl.float32))
    else:
        x = libdevice.expm1(x)
    return x


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        x = tl.where(tl.abs(x) < 1e-8, x, tl.log(1 + x.to(tl.float64)).to(tl.float32))
    else:
        x = libdevice.log1p(x)
    return x


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        x = tl.where(tl.abs(x) < 1e-4, x, (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32))
    else:
        x = libdevice.tanh(x)
    return x


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        x = _tanh_from_exp(x)
    elif is_cuda():
        x = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        x = _tanh_from_exp(x)
    return x


@triton.jit
def _tanh_from_exp(x: tl.tensor) -> tl.tensor:
    """Near zero its error is small only beside 1, which is what a GELU adds to it."""
    return 1 - 2 * fast_reciprocal(1 + tl.exp2(x * _TWICE_LOG2_E))


@triton.jit
def fast_reciprocal(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        x = 1 / x
    elif is_cuda():
        x = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        x = libdevice.fast_dividef(1.0, x)
    return x
