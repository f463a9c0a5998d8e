"""Keeps the head of a transformers model in one graph.

GPT-2 and other older models log a warning, once, between their last product and their loss. Dynamo ends the
graph there on every call, and no backend can fuse across that. As export does, we have it skip that call.
"""

import logging
from typing import Any

from wrapt import register_post_import_hook

from fusepass._compat import _dynamo

_MODULE = "transformers.modeling_utils"


def keep_heads_whole() -> None:
    register_post_import_hook(_skip_its_warnings, _MODULE)


def _skip_its_warnings(module: object) -> None:
    logger: Any = logging.getLogger(_MODULE)  # transformers adds the method
    _dynamo.skip_when_compiling(logger.warning_once)
