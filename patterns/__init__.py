"""What fusepass recognises: products, pointwise steps, activations, and the fusions made of them."""

from fusepass.engine.pattern import Pattern
from fusepass.patterns.heads.matching import HEADS
from fusepass.patterns.region.gated import GATED
from fusepass.patterns.region.single import ACTIVATION_PATTERNS, ARITHMETIC

DEFAULT_PATTERNS: tuple[Pattern, ...] = (GATED, *ACTIVATION_PATTERNS, ARITHMETIC, *HEADS)
