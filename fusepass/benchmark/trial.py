"""A case's module and tensors on a device, and the step that each contender makes of them."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusepass._compat._torch import TorchDispatchMode
from fusepass.benchmark.cases import Case
from fusepass.benchmark.contenders import BACKEND, CONTENDERS, ONNX_RUNTIME, UNQUANTISED, Forward
from fusepass.benchmark.models import quantised
from fusepass.benchmark.workloads import Tensors
from fusepass.testing.jitter import PRODUCTS, Jitter
from fusepass.testing.reference import grouped_in_float64

Step = Callable[[Tensors], Tensors]

ROTATED_BYTES = 128 * 2**20  # over twice the L2 cache of an H100 or H200
JITTERED_RUNS = 8


class _Jittered(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._jitter = Jitter(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in PRODUCTS:  # in 16 bits, a CPU could take minutes over them
            result = func(*(x.float() for x in args), **kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)
        return self._jitter(func, args, kwargs, result)


class _WithGroups(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_grouped = func is torch.ops.aten._grouped_mm.default
        return grouped_in_float64(*args[:3]) if is_grouped else func(*args, **(kwargs or {}))


def _in_dtype(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Adapters stay in fp32, as PEFT keeps them."""
    module.to(dtype)
    for name, parameter in module.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()
    return module


def _first(results: Tensor | Tensors) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]


class Trial:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        torch.manual_seed(0)
        with torch.device(device):
            module, draw, self._is_layer = case.build(case.tiny)
            self.module = _in_dtype(module, case.dtype).train(case.train)
            self.inputs = self._cast(draw(), case.dtype)
            self.others = [self._cast(draw(), case.dtype) for _ in range(self._sets() - 1)]
        self._plain = self.module
        if case.quantised:
            self.module = quantised(self._plain, weights_only=case.dtype != torch.float32)
        # Without its dropout, a module's results can be compared with float64.
        self._steady = copy.deepcopy(self.module).eval() if case.dropout else self.module
        with torch.no_grad():
            self.upstream = (
                torch.randn_like(self._output(self._steady, self.inputs)) if case.train else torch.empty(0)
            )

    def step(self, forward: Forward) -> Step:
        return partial(self._run, forward, list(self.module.parameters()), self.upstream)

    def first_call(self, contender: str) -> tuple[Forward, Tensors, float]:
        """The contender, the results of its first step, and the seconds to them, compiling included."""
        synchronize = torch.get_device_module(self.device).synchronize
        options: dict[str, Any] = {"options": {"fusepass.prefer": self.case.prefer}}
        settings = {BACKEND: options, ONNX_RUNTIME: {"int8": self.case.quantised}}.get(contender, {})
        module = self._plain if contender in (ONNX_RUNTIME, UNQUANTISED) else self.module
        synchronize()
        start = time.perf_counter()
        forward = CONTENDERS[contender](module, self.inputs, **settings)
        torch.manual_seed(0)
        results = self.step(forward)(self.inputs)
        synchronize()
        return forward, results, time.perf_counter() - start

    def exact(self) -> Tensors:
        """The step in float64, with no dropout and no quantisation."""
        module = copy.deepcopy(self._steady if self.case.dropout else self._plain).double()
        inputs = self._cast(self.inputs, torch.float64)
        with _WithGroups():
            return self._run(module, list(module.parameters()), self.upstream.double(), inputs)

    def steady(self) -> Tensors:
        """Eager's step without dropout."""
        return self._run(self._steady, list(self._steady.parameters()), self.upstream, self.inputs)

    def jittered(self) -> Iterator[Tensors]:
        """Eager steps that each round differently."""
        for seed in range(JITTERED_RUNS):
            with _Jittered(seed):
                results = self.steady()
            yield results

    def rotations(self, steps: dict[str, Step]) -> dict[str, Callable[[], Tensors]]:
        return {name: partial(self._rotate, step) for name, step in steps.items()}

    def _rotate(self, step: Step) -> Tensors:
        """One step on each set of inputs. The set that `exact` used comes last, and gives the results."""
        for inputs in self.others:
            step(inputs)
        return step(self.inputs)

    def _run(self, forward: Forward, parameters: list[Tensor], upstream: Tensor, inputs: Tensors) -> Tensors:
        output = self._output(forward, inputs)
        if not self.case.train:
            return (output,)
        trained = [x for x in (*parameters, *inputs) if x.requires_grad]
        return output.detach(), *torch.autograd.grad(output, trained, upstream)

    def _output(self, forward: Forward, inputs: Tensors) -> Tensor:
        if not self.case.autocast:
            return _first(forward(*inputs))
        with torch.autocast(self.device, torch.bfloat16):
            output = _first(forward(*inputs))
        # An fp32 loss is only as exact as the 16-bit products, and the check goes by a result's dtype.
        return output.bfloat16() if output.dtype == torch.float32 else output

    def _cast(self, inputs: Tensors, dtype: torch.dtype) -> Tensors:
        train = self.case.train and self._is_layer
        return tuple(
            x.detach().to(dtype).requires_grad_(train) if x.is_floating_point() else x for x in inputs
        )

    def _sets(self) -> int:
        if self.device == "cpu":  # there the cases' sizes decide what stays in the caches
            return 1
        size = sum(tensor.nbytes for tensor in (*self.inputs, *self.module.parameters()))
        return min(max(2, math.ceil(ROTATED_BYTES / size)), 64)
