"""`prepare`: compiles a model for a trainer or a server that knows nothing of fusepass."""

import dataclasses
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fusepass._compat._torch import REPLICATE
from fusepass.frontends.calls import Purpose, is_instance, purpose_of, with_dynamic_sizes

Model = TypeVar("Model", bound=Callable[..., Any])

# On the model, so that preparing it also reaches a part of it that was prepared before.
_KEEP_LOGITS = "_fusepass_keep_logits"
_FORWARD, _BASE = "_fusepass_forward", "_fusepass_base"
_NOT_GIVEN = object()
# Inductor would otherwise leave a loop on one thread for good, because the first request was short.
_OPTIONS = {purpose: {"cpp.dynamic_threads": True} for purpose in (Purpose.SERVING, Purpose.PREFILL)}


@overload
def prepare(model: Model, keep_logits: bool = False, **compile_keywords: Any) -> Model: ...
@overload
def prepare(*, keep_logits: bool = False, **compile_keywords: Any) -> Callable[[Model], Model]: ...
def prepare(model: Any = _NOT_GIVEN, keep_logits: bool = False, **compile_keywords: Any) -> Any:
    """Compiles a module or a pipeline of transformers in place, preferring memory to speed, and returns it.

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
    if isinstance(model, nn.Module) or is_instance(model, "transformers", "Pipeline"):
        for part in _parts(model):
            _prepare_module(part, keep_logits, compile_keywords)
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


def _parts(model: Any) -> list[nn.Module]:
    """The modules to compile. What other libraries wrap them in is left alone."""
    # It only passes calls on, inside a context manager in which Dynamo cannot resume after a break.
    if is_instance(model, "peft", "PeftModel"):
        return _parts(model.get_base_model())
    if not isinstance(model, nn.Module):
        return _parts(model.model)
    # Its own modules pass on a tokenizer's output, which they change in place.
    if is_instance(model, "sentence_transformers", "SentenceTransformer", "CrossEncoder"):
        return _transformers_in(model) or [model]
    # `generate` calls an encoder by itself.
    if is_instance(model, "transformers", "PreTrainedModel") and model.config.is_encoder_decoder:  # type: ignore[union-attr]
        return [model, model.get_encoder()]  # type: ignore[operator]
    return [model]


def _transformers_in(module: nn.Module) -> list[nn.Module]:
    if is_instance(module, "transformers", "PreTrainedModel"):
        return [module]
    return [each for child in module.children() for each in _transformers_in(child)]


def _prepare_function(function: Any, keywords: dict[str, Any]) -> Any:
    compiled = _Compiled(getattr(function, "__qualname__", type(function).__name__), keywords)

    @functools.wraps(function)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        return compiled(Purpose.TRAINING, function, args, kwargs, False)

    return prepared


def _prepare_module(model: nn.Module, keep_logits: bool, keywords: dict[str, Any]) -> None:
    """Replaces `forward`, not `__call__`: some wrappers call it directly, and FSDP's hooks stay outside.

    It is a method of a subclass. Stored on the model, it would still run this model in a shallow copy, and
    would keep the weights alive after `del`.
    """
    takes_batches = is_instance(model, "transformers", "PreTrainedModel")
    compiled = _Compiled(f"{type(model).__name__}.forward", keywords, takes_batches)
    if earlier := vars(model).get(_FORWARD):  # a trainer may have wrapped it since
        vars(model)[_FORWARD] = dataclasses.replace(earlier, compiled=compiled)
    else:
        own = vars(model).get("forward")
        signature = inspect.signature(model.forward)
        positional = [x.name for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        labels_at = positional.index("labels") if "labels" in positional else sys.maxsize
        is_method = inspect.ismethod(own) and own.__self__ is model
        vars(model)[_FORWARD] = _Forward(compiled, own.__func__ if is_method else own, is_method, labels_at)  # type: ignore[union-attr]
        vars(model).pop("forward", None)
        _subclass(model, signature)
    for module in model.modules():
        if _FORWARD in vars(module):
            setattr(module, _KEEP_LOGITS, keep_logits)


def _subclass(model: nn.Module, signature: inspect.Signature) -> None:
    if is_parametrized(model):  # that class is the model's own, and removing its parametrizations drops it
        type(model).__bases__ = (_prepared_class(type(model).__bases__[0], signature),)
    else:
        object.__setattr__(model, "__class__", _prepared_class(type(model), signature))


def _prepared_class(base: Any, signature: inspect.Signature) -> type[nn.Module]:
    """It has its base's names, by which libraries look up and save a model."""
    if _BASE in vars(base):
        return base

    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A new instance of this class, such as a slice of a Sequential, has not been prepared.
        return getattr(model, _FORWARD, base.forward)(model, *args, **kwargs)

    def reduce(model: nn.Module, protocol: Any) -> Any:
        make, args, *rest = base.__reduce_ex__(model, protocol)
        return (_unpickled, (base, signature), *rest) if args == (type(model),) else (make, args, *rest)

    # Trainers choose the data's columns, and how to scale the loss, by this.
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    if later := getattr(base, "cls_to_become", None):  # a lazy module changes its class at its first call
        names["cls_to_become"] = _prepared_class(later, signature)
    methods = {"forward": forward, "__reduce_ex__": reduce, REPLICATE: _refuse_data_parallel}
    return type(base)(base.__name__, (base,), {**names, **methods, _BASE: base})


def _unpickled(base: type[nn.Module], signature: inspect.Signature) -> nn.Module:
    return object.__new__(_prepared_class(base, signature))


def _refuse_data_parallel(model: nn.Module) -> NoReturn:
    raise RuntimeError(
        "nn.DataParallel cannot copy a model that fusepass has prepared; start a process for each GPU, "
        "as with torchrun, or show this process one GPU with CUDA_VISIBLE_DEVICES"
    )


@dataclasses.dataclass
class _Forward:
    """What a prepared module's `forward` runs."""

    compiled: "_Compiled"
    own: Any  # what another library had put in that place, if any
    takes_model: bool  # whether that was a method
    labels_at: int

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if self.labels_at < len(args) else kwargs.get("labels")
        drops = model.training and labels is not None and not getattr(model, _KEEP_LOGITS)
        # Inside other compiled code, there is nothing left to compile.
        is_traced, values = torch.compiler.is_compiling(), (*args, *kwargs.values())
        purpose = None if is_traced else purpose_of(model, values, labels is not None)
        function = getattr(model, _BASE, type(model)).forward if self.own is None else self.own
        takes_model = self.takes_model or self.own is None
        return self.compiled(purpose, function, (model, *args) if takes_model else args, kwargs, drops)


class _Compiled:
    """`_call`, compiled for each purpose. A copy or a pickle compiles afresh."""

    def __init__(self, name: str, keywords: dict[str, Any], takes_batches: bool = False) -> None:
        self.name, self.keywords = name, keywords
        self.marks_sizes = takes_batches and keywords.get("dynamic") is not False
        # Dynamo limits the recompiles of each code object, and two models should not share that limit.
        self.calls = {
            purpose: torch.compile(
                types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__),
                **_with_options(keywords, _OPTIONS.get(purpose, {})),
            )
            for purpose in Purpose
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self.name, self.keywords, self.marks_sizes)

    def __call__(
        self, purpose: Purpose | None, function: Any, args: Any, kwargs: Any, drops_logits: bool
    ) -> Any:
        if purpose is None or torch.compiler.is_compiling():
            return _call(function, args, kwargs, drops_logits)
        from fusepass._compat import _dynamo

        if _dynamo.would_miss_global_hooks():
            message = "fusepass runs a prepared model uncompiled while it has a late global hook"
            warnings.warn(message, stacklevel=1)
            return _call(function, args, kwargs, drops_logits)
        if self.marks_sizes:
            args, kwargs = with_dynamic_sizes(args, kwargs)
        # A decoder's views tie its graph to a batch of one in any case, and it is quicker for knowing that.
        any_batch = self.marks_sizes and purpose is Purpose.SERVING
        any_cache = self.marks_sizes and purpose in (Purpose.PREFILL, Purpose.DECODING)
        with _dynamo.tracing_whole_models(any_batch, any_cache):
            return self.calls[purpose](function, args, kwargs, drops_logits)


def _with_options(keywords: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    from fusepass._compat import _inductor

    if keywords.get("backend", "fusepass") != "fusepass":
        return keywords
    # torch.compile takes a mode or options, but not both.
    of_mode = _inductor.settings(keywords.get("mode"), {}).config
    options = {"fusepass.prefer": "memory", **defaults, **of_mode, **(keywords.get("options") or {})}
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
