"""What `prepare` reads from a call of a module: its purpose, and which of its sizes will change."""

import enum
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (Tensor, int, float, str, tuple, list, dict, types.NoneType)


class Purpose(enum.Enum):
    """Each is compiled with its own settings, and has its own limit of recompiles."""

    TRAINING = enum.auto()  # or any other call that may need a loss or a gradient
    SERVING = enum.auto()
    PREFILL = enum.auto()  # of a static cache
    DECODING = enum.auto()  # one token, with a static cache


def is_instance(x: object, library: str, *names: str) -> bool:
    """It imports nothing: no object can be of a library that is not loaded."""
    return library in sys.modules and any(isinstance(x, getattr(sys.modules[library], n)) for n in names)


def purpose_of(model: nn.Module, values: tuple[Any, ...], has_labels: bool) -> Purpose | None:
    """None for a call that is not to be compiled.

    A cache of keys and values that is not static changes with each token, and Dynamo would compile for each
    of its states. Any object that is not plain data may be such a cache.
    """
    if torch.is_grad_enabled():
        return Purpose.TRAINING
    if caches := [x for x in values if not isinstance(x, _PLAIN)]:
        if not all(map(_is_static, caches)):
            return None
        is_one_token = any(_is_tokens(x) and x.shape[1] == 1 for x in values)
        return Purpose.DECODING if is_one_token else Purpose.PREFILL
    return Purpose.TRAINING if model.training or has_labels else Purpose.SERVING


def _is_static(cache: object) -> bool:
    cache = getattr(cache, "self_attention_cache", cache)
    return getattr(cache, "is_compileable", False) and not is_instance(cache, "transformers", "DynamicCache")


def _is_tokens(x: object) -> bool:
    """Or anything else with a whole number for each token, as a padding mask has."""
    return isinstance(x, Tensor) and x.dim() == 2 and not x.is_floating_point()


def with_dynamic_sizes(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """For a model of transformers, whose inputs start with the batch, and then the length if they are text.

    The keywords come back sorted, because Dynamo compiles for each order of them.
    """
    from fusepass._compat import _dynamo

    batch = next((len(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dim()), 0)

    def marked(x: Any, is_mask: bool = False) -> Any:
        if type(x) is dict and is_mask:  # one mask for each kind of layer
            return {key: marked(each, is_mask) for key, each in x.items()}
        if type(x) is not Tensor or x.dim() == 0 or x.requires_grad:
            return x
        # Any size of one but the batch's may be broadcast, or is the one token of a decoding step.
        lengths = [dim for dim in range(1, x.dim()) if x.shape[dim] > 1 and (is_mask or _is_tokens(x))]
        return _dynamo.marked_dynamic(x, [0] * (len(x) == batch) + lengths)

    named = {name: marked(kwargs[name], name.endswith("attention_mask")) for name in sorted(kwargs)}
    return tuple(map(marked, args)), named
