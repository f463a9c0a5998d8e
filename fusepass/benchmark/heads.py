"""A language model's last product with each kind of loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusepass.benchmark.workloads import Workload


def _wide(z: Tensor) -> Tensor:
    """The upcast that transformers makes, which leaves the float64 reference as it is."""
    return z.to(torch.promote_types(z.dtype, torch.float32))


def _cross_entropy(z: Tensor, y: Tensor, *_: Any) -> Tensor:
    return F.cross_entropy(_wide(z), y)


def _with_metrics(z: Tensor, y: Tensor, *_: Any) -> tuple[Tensor, ...]:
    log_p = _wide(z).log_softmax(-1)
    with torch.no_grad():
        entropy, accuracy = -(log_p.exp() * log_p).sum(-1).mean(), (z.argmax(-1) == y).float().mean()
    return F.nll_loss(log_p, y), entropy, accuracy


def _policy(z: Tensor, y: Tensor, *_: Any) -> Tensor:
    """Each row's weight in the loss depends on its own log-probability, as in GRPO."""
    ratio = (_wide(z).log_softmax(-1).gather(1, y[:, None]) + math.log(z.shape[1])).exp()
    return -torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean()


def _entropy_bonus(z: Tensor, y: Tensor, *_: Any) -> Tensor:
    log_p = _wide(z).log_softmax(-1)
    return F.nll_loss(log_p, y) + 0.01 * (log_p.exp() * log_p).sum(-1).mean()


def _forward_kl(z: Tensor, y: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = _wide(z).log_softmax(-1), _wide(teacher).log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _jensen_shannon(z: Tensor, y: Tensor, teacher: Tensor) -> Tensor:
    logs = _wide(z).log_softmax(-1), _wide(teacher).log_softmax(-1)
    mixture = torch.logaddexp(*logs) - math.log(2)
    first, second = (F.kl_div(mixture, each, reduction="batchmean", log_target=True) for each in logs)
    return (first + second) / 2


# Each takes the logits, the labels and a teacher's logits. Of several results, the first is trained.
LOSSES: dict[str, Callable[..., Any]] = {
    "loss": _cross_entropy,
    "row_losses": lambda z, y, _: F.cross_entropy(_wide(z), y, reduction="none"),
    "half_ignored": lambda z, y, _: _cross_entropy(z, y.masked_fill(y % 2 == 0, -100)),
    "logits_returned": lambda z, y, _: (_cross_entropy(z, y), z),
    "sliced": lambda z, y, _: _cross_entropy(z[:, :-100], y // 2),
    "metrics": _with_metrics,
    "entropy": _entropy_bonus,
    "policy": _policy,
    "frozen_policy": _policy,
    "kl": _forward_kl,
    "jensen_shannon": _jensen_shannon,
}


class Head(nn.Module):
    """What is not trained is a buffer."""

    def __init__(self, kind: str, rows: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.kind, self.has_teacher = kind, kind in ("kl", "jensen_shannon")
        weight = torch.randn(classes, hidden) / hidden**0.5
        self.weight = nn.Buffer(weight) if kind == "frozen_policy" else nn.Parameter(weight)
        if self.has_teacher:
            self.states, self.teacher = nn.Buffer(torch.randn(rows, hidden)), nn.Buffer(weight.flip(0))

    def forward(self, x: Tensor, labels: Tensor) -> Any:
        z, teacher = (
            F.linear(x, self.weight),
            F.linear(self.states, self.teacher) if self.has_teacher else None,
        )
        return z.log_softmax(-1) if self.kind == "log_softmax" else LOSSES[self.kind](z, labels, teacher)


def workload(kind: str, rows: int, hidden: int, classes: int, tiny: bool) -> Workload:
    if tiny:
        rows, hidden, classes = 16, 32, 301
    module = Head(kind, rows, hidden, classes)
    return Workload(
        module, lambda: (torch.randn(rows, hidden), torch.randint(classes, (rows,))), is_layer=True
    )


def by_torch(head: Any, x: Tensor, labels: Tensor) -> Tensor:
    return F.linear_cross_entropy(x, head.weight, labels, options=nn.LinearCrossEntropyOptions())


def by_trl(head: Any, x: Tensor, labels: Tensor) -> Tensor:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as columns

    return -ChunkedLogProbFunction.apply(x, head.weight, None, labels, 1.0, columns, None, 1.0, ())[0].mean()
