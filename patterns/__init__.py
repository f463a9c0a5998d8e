"""What fusepass recognises: products, pointwise steps, activations, and the fusions made of them."""

from fusepass.engine.pattern import Pattern
from fusepass.patterns.gated import GATED
from fusepass.patterns.gemm_epilogue import ACTIVATION_PATTERNS, ARITHMETIC
from fusepass.patterns.heads import HEADS

DEFAULT_PATTERNS: tuple[Pattern, ...] = (GATED, *ACTIVATION_PATTERNS, ARITHMETIC, *HEADS)
