"""Tells the patterns where a graph ends early, and keeps the head of a transformers model in one graph.

GPT-2 and other older models log a warning, once, between their last product and their loss. Dynamo ends the
graph there on every call, and no backend can fuse across that. As export does, we have it skip that call.
"""

import logging
import os
from typing import Any

from torch.fx import GraphModule
from wrapt import register_post_import_hook

from fusepass._compat import _dynamo
from fusepass.engine.nodes import leave_note
from fusepass.frontends.compile.heads.calls import is_product
from fusepass.patterns.region.single import BEFORE_A_BREAK

_MODULE = "transformers.modeling_utils"


def note_graph_break(module: GraphModule) -> None:
    if frame := _dynamo.break_that_ends(module):
        for node in filter(is_product, module.graph.nodes):
            leave_note(node, BEFORE_A_BREAK, f"{os.path.basename(frame.filename)}:{frame.lineno}")


def keep_heads_whole() -> None:
    register_post_import_hook(_skip_its_warnings, _MODULE)


def _skip_its_warnings(module: object) -> None:
    logger: Any = logging.getLogger(_MODULE)  # transformers adds the method
    _dynamo.skip_when_compiling(logger.warning_once)
