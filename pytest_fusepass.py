"""fusepass's pytest plugin.

pytest loads it in every run, so it stands outside the package, whose import needs torch.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fusepass.testing import Recorder


@pytest.fixture
def fusepass_recorder(monkeypatch: pytest.MonkeyPatch) -> Iterator[Recorder]:
    """A fresh Recorder to pass as `torch.compile(model, backend=...)`, with Dynamo reset before and after."""
    import torch

    from fusepass._compat._inductor import TRACE_LOGGER
    from fusepass.testing import Recorder

    if "TORCH_TRACE" not in os.environ:
        # pytest would capture its empty records, and bury a failure's message under screens of them.
        monkeypatch.setattr(logging.getLogger(TRACE_LOGGER), "disabled", True)
    # Otherwise earlier tests use up the recompile limit, or make this test's shapes dynamic.
    torch.compiler.reset()
    yield Recorder()
    torch.compiler.reset()
