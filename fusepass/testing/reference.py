"""Runs a model in float64, with the random draws and the ReLU masks of another run."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from fusepass._compat._torch import OpOverload, TorchDispatchMode, pytree, schema
from fusepass.checking.intervals import FAST_GELU_ERROR, FAST_GELU_SLOPE_ERROR
from fusepass.epilogue.expr import ACCS, walk
from fusepass.epilogue.kinds import COLUMN, LABELS, STORE
from fusepass.epilogue.primitives import expand
from fusepass.epilogue.products import by_depth, by_rows
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import parse, to_text
from fusepass.ops.gemm import OVERLOADS, run_fused
from fusepass.testing.jitter import Jitter
from fusepass.testing.nodes import NodeCheck, check_node

aten = torch.ops.aten

_RELUS = (aten.relu.default, aten.relu_.default)


def _is_draw(func: Any) -> bool:
    # Attention is tagged whether or not it drops anything.
    tags = func.tags if isinstance(func, OpOverload) else ()
    return torch.Tag.nondeterministic_seeded in tags and "attention" not in str(func)


def _draw_key(func: OpOverload) -> tuple[Any, ...]:
    """Names a draw by the random state before it, which a checkpoint's recompute restores."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return func, *(state.numpy().tobytes() for state in states)


def _dtype_of(value: Any) -> torch.dtype | None:
    return value if isinstance(value, torch.dtype) else getattr(value, "dtype", None)


def memory_of(x: Any) -> int:
    """The same for a tensor and its views."""
    return x.untyped_storage().data_ptr() if _is_plain(x) and x.layout == torch.strided else id(x)


def _is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter)


class _Mode(TorchDispatchMode):
    """Sees a compiled graph when it runs, and stays out of the way while it is compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class Tape(_Mode):
    """Notes what a run's ReLUs gave, inside fused products too, the dtypes of its draws, and its writes.

    It judges each fused node as it runs.
    """

    def __init__(self, jitter: Jitter | None = None) -> None:
        super().__init__()
        self.jitter = jitter
        self.relus: list[torch.Tensor] = []
        self.draws: dict[tuple[Any, ...], list[torch.dtype | None]] = {}
        self.writes: list[int] = []
        self.nodes: list[NodeCheck] = []
        self.has_fast_gelu = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_draw(func):
            self.draws[_draw_key(func)] = list(map(_dtype_of, pytree.tree_leaves((args, kwargs or {}))))
        if isinstance(func, OpOverload) and schema(func).is_mutable and args:
            self.writes.append(memory_of((kwargs or {}).get("out", args[0])))
        result = func(*(self.jitter.before(func, args) if self.jitter else args), **(kwargs or {}))
        if func in _RELUS:
            self.relus.append(result.clone())
        elif func in OVERLOADS:
            self._note_fused(*args)
        if node := check_node(func, args, kwargs or {}, result):
            self.nodes.append(node)
            self.has_fast_gelu |= "gelu" in node["label"] and args[0].dtype.itemsize <= 2
        return self.jitter(func, args, kwargs or {}, result) if self.jitter else result

    def _note_fused(self, *args: Any) -> None:
        *operands, side, text = args
        epilogue = parse(text)
        for step in walk(expand(epilogue.values, keep="relu".__eq__)):
            if step.op == "relu" and not epilogue.results_read([step]):
                epilogue, side = _without_labels(epilogue, side)
                # The second weight is read, if only to be dropped, so that the same kernel computes it.
                outputs = (
                    Output(STORE, step),
                    *(Output(STORE, acc) for acc in ACCS[1 : len(operands) - 1]),
                )
                alone = dataclasses.replace(epilogue, outputs=outputs, joined=())
                self.relus.append(run_fused(operands, side, to_text(alone))[0])


def _without_labels(epilogue: Epilogue, sides: list[torch.Tensor]) -> tuple[Epilogue, list[torch.Tensor]]:
    """Only a row reduction may take labels, and no ReLU reads them. An unread column takes their place."""
    kinds = tuple(COLUMN if kind is LABELS else kind for kind in epilogue.sides)
    sides = [
        x.bool().reshape(-1, 1) if kind is LABELS else x
        for kind, x in zip(epilogue.sides, sides, strict=True)
    ]
    return dataclasses.replace(epilogue, sides=kinds), sides


class Float64(_Mode):
    """Widens every op to float64, and repeats the draws of the unfused run.

    Where a ReLU's input is within rounding of zero, its gradient takes the side that the `followed` run took.
    With `fast_gelu`, GELU and its slope are off by the errors that the fast 16-bit forms are allowed.
    """

    def __init__(self, unfused: Tape, followed: Tape, fast_gelu: bool = False) -> None:
        super().__init__()
        self._draws, self._unfused_relus = unfused.draws, iter(unfused.relus)
        self._followed, self._fast_gelu = followed.relus, fast_gelu
        # By the memory of a ReLU's result: that result, so that the memory stays its own, and the mask.
        self._masks: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __enter__(self) -> Any:
        if hasattr(torch.ops.torchao, "quantize_affine"):
            # They refuse float64. While this library lives, each op arrives here whole and is given fp32.
            self._library: Any = torch.library.Library("torchao", "IMPL")
            for op, device in itertools.product(("quantize_affine", "dequantize_affine"), ("CPU", "CUDA")):
                self._library.impl(op, torch.library.fallthrough_kernel, f"Autograd{device}")
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._library = None
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aliases = isinstance(func, OpOverload) and any(each.alias_info for each in schema(func).returns)
        # A view or an in-place op must get the very tensor, not a wider copy.
        kept = 1 if aliases else 0
        rest, kwargs = pytree.tree_map(_widened, (args[kept:], kwargs or {}))
        args = (*args[:kept], *rest)
        if func in _RELUS:
            mask, result = self._mask(args[0]), func(*args)
            if mask is not None:
                self._masks[memory_of(result), result.storage_offset()] = result, mask
            return result
        if func is aten.threshold_backward.default:
            _, mask = self._masks.get((memory_of(args[1]), args[1].storage_offset()), (None, None))
            if mask is not None and mask.shape == args[1].shape and args[2] == 0:
                return args[0].where(mask, 0)
        if func is aten._grouped_mm.default:
            return grouped_in_float64(*args[:3])
        if str(func).startswith(("torchao.quantize_", "torchao.dequantize_", "quantized_decomposed.")):
            args, kwargs = pytree.tree_map(partial(_widened, dtype=torch.float32), (args, kwargs))
        if _is_draw(func):
            result = self._draw(func, args, kwargs)
            return args[0].copy_(result) if aliases else result
        result = func(*args, **kwargs)
        return result if aliases else self._with_fast_error(func, args, pytree.tree_map(_widened, result))

    def _mask(self, x: torch.Tensor) -> torch.Tensor | None:
        exact, unfused = torch.relu(x), next(self._unfused_relus, None)
        # Fusion reorders and reshapes, so the same ReLU of the other run is the one that looks most alike.
        candidates = [each.reshape(x.shape) > 0 for each in self._followed if each.numel() == x.numel()]
        if x.dim() == 4:  # a fused convolution has its channels last
            candidates += [each.reshape(x.movedim(1, -1).shape).movedim(-1, 1) for each in candidates]
        if unfused is None or unfused.shape != x.shape or not candidates or not x.numel():
            return None
        mask = min(candidates, key=lambda candidate: int((candidate != (x > 0)).sum()))
        finite = exact.nan_to_num(0, 0, 0)
        rounding = 2 * (unfused - exact).nan_to_num(0, 0, 0).abs().max()
        rounding += torch.finfo(unfused.dtype).eps * finite.norm() / math.sqrt(x.numel())
        return mask.where(x.abs() <= rounding, exact != 0)

    def _draw(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Which numbers a generator gives depends on the dtype, so the draw is made in the unfused run's."""
        dtypes = self._draws.get(_draw_key(func))
        values, structure = pytree.tree_flatten((args, kwargs))
        if dtypes is None or len(dtypes) != len(values):
            raise RuntimeError(
                f"verify cannot repeat the draws of {func} in float64; call model.eval() first"
            )
        narrowed = [
            value.to(dtype) if isinstance(value, torch.Tensor) else dtype or value
            for value, dtype in zip(values, dtypes, strict=True)
        ]
        narrow_args, narrow_kwargs = pytree.tree_unflatten(narrowed, structure)
        drawn = func(*narrow_args, **narrow_kwargs)
        if func is aten.native_dropout.default:
            x, probability, training = args
            return x * drawn[1] / (1 - probability if training and probability < 1 else 1), drawn[1]
        return pytree.tree_map(_widened, drawn)

    def _with_fast_error(self, func: Any, args: Any, result: Any) -> Any:
        if self._fast_gelu and func is aten.gelu.default:
            return result + FAST_GELU_ERROR * result.abs().clamp_min(1)
        if self._fast_gelu and func is aten.gelu_backward.default:
            return result + FAST_GELU_SLOPE_ERROR * args[0]
        return result


def grouped_in_float64(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None = None) -> torch.Tensor:
    """PyTorch's own op does not take that dtype."""
    if ends is None:
        return a @ b
    if a.dim() == b.dim():
        return by_depth(a.expand(len(ends), -1, -1), b.expand(len(ends), -1, -1), ends)
    return by_rows(a, b, ends) if b.dim() == 3 else by_rows(b.mT, a.mT, ends).mT


def _widened(value: Any, dtype: torch.dtype = torch.float64) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return dtype
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(dtype)
    return value


@contextlib.contextmanager
def widened_in_place(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Autograd casts each gradient to its leaf's dtype, so the leaves themselves must be float64."""
    # A quantised weight stands for floats, but is made of other tensors. Ops widen those as they read them.
    floats = {id(x): x for x in tensors if x.is_floating_point() and (x.requires_grad or _is_plain(x))}
    originals = [(x, x.data) for x in floats.values()]
    try:
        for tensor, data in originals:
            tensor.data = data.to(torch.float64, copy=True)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
