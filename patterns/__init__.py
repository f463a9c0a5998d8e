"""What fusepass recognises: products, pointwise steps, activations, and the fusions made of them."""

from fusepass.engine.pattern import Pattern
from fusepass.patterns.gemm_epilogue import ACTIVATION_PATTERNS, ARITHMETIC

# Activations come first: a residual add between two products should join the one that must fuse anyway.
DEFAULT_PATTERNS: tuple[Pattern, ...] = (*ACTIVATION_PATTERNS, ARITHMETIC)
