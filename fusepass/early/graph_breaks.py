"""Keeps the head of a transformers model in one graph.

GPT-2 and other older models log a warning, once, between their last product and their loss. Dynamo ends the
graph there on every call, and no backend can fuse across that. As export does, we have it skip that call.
"""

from __future__ import annotations

import logging
from typing import Any

from fusepass import _inductor
from fusepass._imports import after_import

_MODULE = "transformers.modeling_utils"


def keep_heads_whole() -> None:
    after_import(_MODULE, _skip_its_warnings)


def _skip_its_warnings() -> None:
    logger: Any = logging.getLogger(_MODULE)  # transformers adds the method
    _inductor.skip_when_compiling(logger.warning_once)
