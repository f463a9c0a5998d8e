"""What fusepass recognises: products, pointwise steps, activations, and the fusions made of them."""

from fusepass.engine.pattern import Pattern
from fusepass.patterns.heads.matching import HEADS
from fusepass.patterns.region.gated import GATED
from fusepass.patterns.region.single import ACTIVATION_PATTERNS, ARITHMETIC
from fusepass.patterns.region.sums import SUMS

DEFAULT_PATTERNS: tuple[Pattern, ...] = (GATED, SUMS, *ACTIVATION_PATTERNS, ARITHMETIC, *HEADS)
