"""`prepare`: compiles a model for a trainer that knows nothing of fusepass."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn, TypeVar, overload

import torch
from torch import Tensor, nn

from fusepass._compat._torch import replace_replication

Model = TypeVar("Model", bound=Callable[..., Any])

# On the model, so that a second `prepare` also reaches a first that a trainer has since wrapped.
_KEEP_LOGITS = "_fusepass_keep_logits"
_NOT_GIVEN = object()
_PLAIN = (Tensor, int, float, str, tuple, list, dict, types.NoneType)


@overload
def prepare(model: Model, keep_logits: bool = False, **compile_keywords: Any) -> Model: ...
@overload
def prepare(*, keep_logits: bool = False, **compile_keywords: Any) -> Callable[[Model], Model]: ...
def prepare(model: Any = _NOT_GIVEN, keep_logits: bool = False, **compile_keywords: Any) -> Any:
    """Compiles a module in place, preferring memory to speed, and returns it.

    In training mode and given `labels`, the module then returns its loss with `logits=None`, unless
    `keep_logits` is set. Other keywords go to `torch.compile`.

    Given a function, such as a trainer's own step, it returns a compiled one with the same results.
    Given only keywords, it returns a decorator.
    """
    if not isinstance(keep_logits, bool):
        raise TypeError(f"`keep_logits` is True or False, not {keep_logits!r}")
    _check_keywords(compile_keywords)
    if model is _NOT_GIVEN:
        return functools.partial(prepare, keep_logits=keep_logits, **compile_keywords)
    if isinstance(model, nn.Module):
        _prepare_module(_without_peft_wrapper(model), keep_logits, compile_keywords)
        return model
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"fusepass.prepare takes a torch.nn.Module or a function, not {model!r:.80}")
    return _prepare_function(model, compile_keywords)


def _check_keywords(keywords: dict[str, Any]) -> None:
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in keywords.keys() - known:
        raise TypeError(
            f"fusepass.prepare takes keep_logits and torch.compile's {', '.join(known)}, but not {name!r}; "
            'its own options go in as options={"fusepass.prefer": "speed"}'
        )


def _without_peft_wrapper(model: nn.Module) -> nn.Module:
    """It only passes calls on, inside a context manager in which Dynamo cannot resume after a break."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def _prepare_function(function: Any, keywords: dict[str, Any]) -> Any:
    compiled = _Compiled(getattr(function, "__qualname__", type(function).__name__), keywords)

    @functools.wraps(function)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        return compiled(function, args, kwargs, False)

    return prepared


def _prepare_module(model: nn.Module, keep_logits: bool, keywords: dict[str, Any]) -> None:
    """Replaces `forward`, not `__call__`: some wrappers call it directly, and FSDP's hooks stay outside."""
    own = vars(model).get("forward")
    if isinstance(earlier := getattr(own, "__func__", None), _Forward):
        own = earlier.own
    function = _Forward(model, own, keywords)
    # As a bound method, it would be lost in a pickle. accelerate rebinds `__func__`, so that copies work.
    forward: Any = functools.partial(function, model)
    forward.__func__ = function
    model.forward = forward
    replace_replication(model, _refuse_data_parallel)
    for module in model.modules():
        if module is model or hasattr(module, _KEEP_LOGITS):
            setattr(module, _KEEP_LOGITS, keep_logits)


def _refuse_data_parallel() -> NoReturn:
    raise RuntimeError(
        "nn.DataParallel cannot copy a model that fusepass has prepared; start a process for each card, "
        "as with torchrun, or show this process one card with CUDA_VISIBLE_DEVICES"
    )


class _Forward:
    """The function of a prepared module's `forward`. `own` is what another library had put there, if any."""

    def __init__(self, model: nn.Module, own: Any, keywords: dict[str, Any]) -> None:
        self.__name__, self.own = "forward", own
        self.is_method = inspect.ismethod(own) and own.__self__ is model
        self.compiled = _Compiled(f"{type(model).__name__}.forward", keywords)
        signature = inspect.signature(own or types.MethodType(type(model).forward, model))
        parameters = signature.parameters.values()
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.labels_at = positional.index("labels") if "labels" in positional else sys.maxsize
        # Trainers choose the data's columns, and how to scale the loss, by this.
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = signature.replace(parameters=[first, *parameters])

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if self.labels_at < len(args) else kwargs.get("labels")
        drops = model.training and labels is not None and not getattr(model, _KEEP_LOGITS)
        run = _call if _is_decoding(args, kwargs) else self.compiled
        if self.own is None:
            return run(type(model).forward, (model, *args), kwargs, drops)
        if self.is_method:  # a copy of the model may share this object
            return run(self.own.__func__, (model, *args), kwargs, drops)
        return run(self.own, args, kwargs, drops)

    __code__ = __call__.__code__  # torch.export reads it


def _is_decoding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A cache of keys and values changes with each token, and Dynamo would compile for each of its states."""
    return not torch.is_grad_enabled() and not all(isinstance(x, _PLAIN) for x in (*args, *kwargs.values()))


class _Compiled:
    """`_call`, compiled. A copy or a pickle compiles afresh."""

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self.name, self.keywords = name, keywords
        # Dynamo limits the recompiles of each code object, and two models should not share that limit.
        call = types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__)
        self.call = torch.compile(call, **_preferring_memory(keywords))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self.name, self.keywords)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return _call(*args)
        from fusepass._compat import _dynamo

        with _dynamo.tracing_whole_models():
            return self.call(*args)


def _preferring_memory(keywords: dict[str, Any]) -> dict[str, Any]:
    from fusepass._compat import _inductor

    if keywords.get("backend", "fusepass") != "fusepass":
        return keywords
    # torch.compile takes a mode or options, but not both.
    of_mode = _inductor.settings(keywords.get("mode"), {}).config
    options = {"fusepass.prefer": "memory", **of_mode, **(keywords.get("options") or {})}
    return keywords | {"backend": "fusepass", "mode": None, "options": options}


def _call(function: Callable[..., Any], args: Any, kwargs: Any, drops_logits: bool) -> Any:
    output = function(*args, **kwargs)
    return _without_logits(output) if drops_logits else output


def _without_logits(output: Any) -> Any:
    """They go only if there is a loss to use instead. Everything else keeps its key and its position."""
    if isinstance(output, MutableMapping):
        if output.get("loss") is not None and "logits" in output:
            output["logits"] = None
        return output
    if getattr(output, "loss", None) is not None and hasattr(output, "logits"):
        return _without_field(output)
    if type(output) is tuple and len(output) >= 2 and all(isinstance(x, Tensor) for x in output[:2]):
        first, second, *rest = output
        if first.dim() == 0 and second.dim() >= 2:
            return first, None, *rest
        if second.dim() == 0 and first.dim() >= 2:
            return None, second, *rest
    return output


def _without_field(output: Any) -> Any:
    if hasattr(output, "_fields"):  # torch 2.11 cannot trace a named tuple's `_replace`
        return type(output)(*[None if name == "logits" else getattr(output, name) for name in output._fields])
    # `dataclasses.replace` would run checks that expect logits, and the class may be frozen.
    object.__setattr__(output, "logits", None)
    return output
