"""Runs a user's model for a tool, and leaves no mark on it."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule
from torch.nn.modules.lazy import LazyModuleMixin

from fusepass._compat import _graph_breaks, _inductor
from fusepass._compat._torch import pytree
from fusepass.engine.pattern import Pattern
from fusepass.frontends.compile.fusion import Fusion
from fusepass.frontends.compile.pipeline import compile_graph
from fusepass.frontends.export.unfusing import unfuse_module
from fusepass.report import Report, report_of
from fusepass.report.drawing.sketch import Sketch
from fusepass.report.graph_breaks import graph_breaks_of

T = TypeVar("T")


def check_call(model: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Once the model is compiled, this mistake would be buried in Dynamo's traceback."""
    if not callable(model):
        raise TypeError(f"expected a program, a module or a function, not a {type(model).__name__}")
    if any(x.is_meta for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)):
        raise ValueError(
            "the compiler drops all work on the meta device: pass torch.export.export(model, args)"
        )
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if inspect.isfunction(function) or inspect.ismethod(function):
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"the model cannot be called ({error}): pass its arguments after it") from None


def fresh_copy(inputs: T) -> T:
    """Copies that the model may write to. A tensor given twice stays one tensor."""
    copies: dict[int, Any] = {}

    def copied(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return copies.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))
        if callable(x) or not hasattr(x, "__dict__"):
            return x
        # Such as a key-value cache. Its tensors may be in an autograd graph, which deepcopy refuses.
        tensors = {id(each): each.detach().clone() for each in named_tensors("", x).values()}
        return copy.deepcopy(x, tensors)

    return pytree.tree_map(copied, inputs)


def writable(copies: T, originals: T) -> T:
    """Autograd lets a model write to an input that needs a gradient only if that is no leaf."""
    return pytree.tree_map(
        lambda x, old: x.clone() if torch.is_tensor(old) and old.grad_fn else x, copies, originals
    )


def named_tensors(prefix: str, tree: Any, depth: int = 4) -> dict[str, torch.Tensor]:
    """The tensors in containers, and in the attributes of plain objects such as dataclasses."""
    found = {}
    for path, value in pytree.tree_flatten_with_path(tree)[0]:
        name = prefix + pytree.keystr(path)
        if isinstance(value, torch.Tensor):
            found[name] = value
        elif depth and hasattr(value, "__dict__") and not callable(value):
            for attribute, each in vars(value).items():
                found |= named_tensors(f"{name}.{attribute}", each, depth - 1)
    return found


@contextlib.contextmanager
def undisturbed(model: object) -> Iterator[None]:
    """Puts the random state, and the model's buffers and counters, back afterwards."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    state: list[tuple[Any, ...]] = [
        (module, name, value, value.detach().clone() if isinstance(value, torch.Tensor) else None)
        for module in modules
        if not isinstance(module, LazyModuleMixin)
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items())
        if isinstance(value, torch.Tensor | int | float)
    ]
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            for module, name, value, contents in state:
                if getattr(module, name, None) is not value:
                    setattr(module, name, value)
                if contents is not None and has_changed(value, contents):
                    value.data.copy_(contents)


def has_changed(tensor: torch.Tensor, before: torch.Tensor) -> bool:
    if tensor.shape != before.shape:
        return True
    return tensor.layout == torch.strided and not ((tensor == before) | (before != before)).all()


def trace_report(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    patterns: tuple[Pattern, ...],
    backward: bool,
) -> Report:
    check_call(model, args, kwargs)
    sketches: list[Sketch] = []

    def finish(module: GraphModule, is_backward: bool, found: list[Sketch]) -> Callable[..., Any]:
        sketches.extend(found)
        # The model runs only to reach its later graphs, and unfused it has no kernel to compile.
        unfuse_module(module)
        return module.forward

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        patches = {"fallback_random": _inductor.setting({}, "fallback_random")}
        return compile_graph(module, inputs, Fusion(patterns, always=True, explains=True), patches, finish)

    args, kwargs = writable(fresh_copy((args, kwargs)), (args, kwargs))
    with (
        undisturbed(model),
        torch.set_grad_enabled(backward),
        _inductor.compiled_once(model, backend) as compiled,
    ):
        compiled(*args, **kwargs)
        return report_of(sketches, graph_breaks_of(_graph_breaks.stops()))
