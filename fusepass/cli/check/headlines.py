"""The headline cases: compiled as a user would, held to the accuracy rule, and timed beside their rivals."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusepass.checking import Run, compare, noise_of
from fusepass.cli import speed
from fusepass.cli.check.parts import Case, Part, Row
from fusepass.epilogue.dtypes import dtype_name
from fusepass.frontends.api import backend_report
from fusepass.runtime.target import Target

_SECONDS = 1.5  # of timing, for each case


def _linear(rows: int, hidden: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, inner), nn.GELU())


def _mlp(rows: int, hidden: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, inner), nn.GELU(), nn.Linear(inner, hidden))


class _SwiGlu(nn.Module):
    def __init__(self, rows: int, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(hidden, inner, bias=False), nn.Linear(hidden, inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class _Loss(nn.Module):
    def __init__(self, rows: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.head, self.labels = (
            nn.Linear(hidden, classes, bias=False),
            nn.Buffer(torch.randint(classes, (rows,))),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits = self.head(x)
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), self.labels)


class Headline(NamedTuple):
    name: str
    build: Callable[[int, int, int], nn.Module]
    dtype: torch.dtype
    size: tuple[int, int, int]  # rows, hidden size, and inner size or classes
    train: bool = True


# With their float64 references, these fit on a card of 8 GiB.
HEADLINES = {
    "gpu": [
        Headline("linear + GELU", _linear, torch.float16, (8192, 768, 3072), train=False),
        Headline("GELU MLP training", _mlp, torch.float16, (8192, 768, 3072)),
        Headline("SwiGLU training", _SwiGlu, torch.bfloat16, (8192, 1024, 2816)),
        Headline("cross-entropy training", _Loss, torch.bfloat16, (4096, 768, 32_000)),
    ],
    "cpu": [
        Headline("linear + GELU", _linear, torch.float32, (1024, 768, 3072), train=False),
        # Without 16-bit instructions, PyTorch's product may take a hundred times as long.
        Headline("linear + GELU", _linear, torch.bfloat16, (128, 768, 3072), train=False),
        Headline("GELU MLP training", _mlp, torch.float32, (12544, 96, 384)),
        Headline("cross-entropy training", _Loss, torch.float32, (1024, 192, 16_000)),
    ],
}


def parts(target: Target, device: torch.device) -> list[Part]:
    def part(headline: Headline) -> Part:
        name = f"{dtype_name(headline.dtype)} {'x'.join(map(str, headline.size))}"
        case = Case(headline.name, name, functools.partial(measure, headline, device))
        return Part(f"{headline.name}, {name}", [case])

    return list(map(part, HEADLINES.get(target.kind, [])))


def measure(headline: Headline, device: torch.device) -> Row:
    torch.manual_seed(0)
    model = headline.build(*headline.size).to(device, headline.dtype)
    x = torch.randn(headline.size[:2]).to(device, headline.dtype)
    with torch.no_grad():
        grad = torch.randn_like(model(x)) if headline.train else None
    calls = {name: _step(forward, model, x, grad) for name, forward in speed.contenders(model).items()}
    exact = copy.deepcopy(model).double()
    wanted = _step(exact, exact, x.double(), None if grad is None else grad.double())()
    problem = _why_wrong({name: call() for name, call in calls.items()}, wanted)
    return {
        "problem": problem,
        "fused": sum(row["fused"] is not None for row in backend_report()),
        "milliseconds": speed.milliseconds(calls, device, _SECONDS),
    }


def _step(
    forward: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, grad: Tensor | None
) -> Callable[[], dict[str, Tensor]]:
    """It gives the output, and with `grad` every gradient."""
    leaves = {"input": x.detach().requires_grad_(grad is not None), **dict(model.named_parameters())}
    names, tensors = [f"the gradient of {name}" for name in leaves], list(leaves.values())

    def run() -> dict[str, Tensor]:
        with torch.set_grad_enabled(grad is not None):
            output = forward(leaves["input"])
        grads = () if grad is None else torch.autograd.grad(output, tensors, grad)
        return {"the output": output.detach(), **dict(zip(names, grads, strict=False))}

    return run


def _why_wrong(results: dict[str, dict[str, Tensor]], wanted: dict[str, Tensor]) -> str | None:
    """What does not fuse runs as Inductor compiles it, so its rounding counts as well as eager's."""
    for name, exact in wanted.items():
        eager, inductor, fused = (Run(each[name], exact) for each in results.values())
        if problem := compare(name, fused, eager, noise=[noise_of(inductor)])["problem"]:
            return f"{name} is wrong: {problem}"
    return None
