"""Fuses classifier heads in Dynamo's graph, before autograd has decided to save their logits.

The patterns read ATen, and Dynamo's graph calls torch functions. So the few calls from a product to its
softmax or loss are traced on their own, and if a head fuses there, the result takes their place.
"""

from fusepass.frontends.compile.heads.graph_breaks import keep_heads_whole
from fusepass.frontends.compile.heads.splice import fuse_heads

__all__ = ["fuse_heads"]

keep_heads_whole()
