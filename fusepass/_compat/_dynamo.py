"""The private settings with which Dynamo traces whole models."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch.utils.hooks import BackwardHook

# In torch 2.11 this crashes on some models, such as Mixtral with its router's loss.
RESUMES_IN_CALLERS = torch.__version__ >= "2.16"
# In torch 2.11, attention ties a graph to a batch of one whatever the settings.
TRACES_ONE_AS_ANY = torch.__version__ >= "2.16"

# Dynamo always breaks the graph at a full backward hook. Resuming inside nn.Module's own code, it would then
# trace this method, which looks for a node of autograd's that tracing removes. No other compile gets here.
BackwardHook._apply_on_tensors._torchdynamo_disable = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def tracing_whole_models(any_batch: bool, any_cache: bool) -> Iterator[None]:
    """Dynamo's settings for one call.

    After a graph break it resumes in the callers too, so that they can drop a result before it is written.
    And it traces a checkpointed layer that has side effects, which then happen in the forward alone.
    It also notices a hook that is added to a module which had none, as PEFT does for `adapter_names`.

    With `any_batch`, a dynamic size of one is traced as any other is. With `any_cache`, the length of a
    static cache is dynamic.
    """
    config: Any = torch.compiler.config
    reverts = [
        _set(
            torch._dynamo.config,
            nested_graph_breaks=RESUMES_IN_CALLERS,
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
            skip_nnmodule_hook_guards=False,
        )
    ]
    if any_batch and TRACES_ONE_AS_ANY:
        reverts.append(_set(torch.fx.experimental._config, backed_size_oblivious=True))
        # Inductor's cache would not notice that setting.
        reverts.append(_set(config, cache_key_tag=f"{config.cache_key_tag} any batch"))
    if any_cache:
        sources = filter(None, [config.dynamic_sources, r".*\.max_cache_len"])
        reverts.append(_set(config, dynamic_sources=",".join(sources)))
    try:
        yield
    finally:
        for revert in reverts:
            revert()


def _set(config: Any, **changes: Any) -> Callable[[], None]:
    """Returns what undoes it. `config.patch` defines a class each time, which would show in a short call."""
    return config._make_closure_patcher(**changes)()


def marked_dynamic(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """The marks go on an alias. On the caller's own tensor, they would reach other compiled code."""
    alias = x.detach()
    torch._dynamo.maybe_mark_dynamic(alias, dims)
    return alias


_traced_without_global_hooks = False


def would_miss_global_hooks() -> bool:
    """Ask before each compiled call. No setting makes Dynamo guard on there being none."""
    global _traced_without_global_hooks
    has_some = bool(torch.nn.modules.module._has_any_global_hook())
    _traced_without_global_hooks |= not has_some
    return has_some and _traced_without_global_hooks


def break_that_ends(module: Any) -> traceback.FrameSummary | None:
    """Where the graph break is that made Dynamo hand this graph to a backend, if one did."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason.user_stack[-1] if reason and reason.graph_break and reason.user_stack else None


def skip_when_compiling(log: Callable[..., Any]) -> None:
    """For every backend: Dynamo asks nothing of a backend before it traces."""
    entry: Any = _AsText(log.__qualname__)
    entry.function = log
    torch._dynamo.config.ignore_logging_functions.add(entry)


class _AsText(str):
    """Equals a function. torch 2.11 writes that setting as JSON at each compile, which a function breaks."""

    function: Callable[..., Any]

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.function

    def __hash__(self) -> int:
        return hash(self.function)
