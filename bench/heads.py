"""Trains each kind of loss head, under Inductor and under fusepass with memory preferred.

python -m bench.heads                 time and memory in fp32 on this CPU
python -m bench.heads --bf16          the same in bf16
python -m bench.heads --device stub   memory in bf16 on the stand-in for an H100
"""

import argparse
import contextlib
import functools
import importlib.util
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

from bench import cpu, cuda
from bench.stub import libraries
from bench.worker import Worker

# Rows, hidden size and classes.
SIZES = {
    "SmolLM2-135M": (4096, 576, 49_152),
    "Qwen3-0.6B": (4096, 1024, 151_936),
    "Llama-8B": (4096, 4096, 128_256),
}


def cross_entropy(z: Tensor, y: Tensor, *_: Any) -> Tensor:
    return F.cross_entropy(z.float(), y)


def with_metrics(z: Tensor, y: Tensor, *_: Any) -> tuple[Tensor, ...]:
    log_p = z.float().log_softmax(-1)
    with torch.no_grad():
        entropy, accuracy = -(log_p.exp() * log_p).sum(-1).mean(), (z.argmax(-1) == y).float().mean()
    return F.nll_loss(log_p, y), entropy, accuracy


def policy(z: Tensor, y: Tensor, *_: Any) -> Tensor:
    """Each row's weight in the loss depends on its own log-probability, as in GRPO."""
    ratio = (z.float().log_softmax(-1).gather(1, y[:, None]) + math.log(z.shape[1])).exp()
    return -torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean()


def entropy_bonus(z: Tensor, y: Tensor, *_: Any) -> Tensor:
    log_p = z.float().log_softmax(-1)
    return F.nll_loss(log_p, y) + 0.01 * (log_p.exp() * log_p).sum(-1).mean()


def forward_kl(z: Tensor, y: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = z.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def jensen_shannon(z: Tensor, y: Tensor, teacher: Tensor) -> Tensor:
    logs = z.float().log_softmax(-1), teacher.float().log_softmax(-1)
    mixture = torch.logaddexp(*logs) - math.log(2)
    return sum(F.kl_div(mixture, each, reduction="batchmean", log_target=True) for each in logs) / 2


HEADS: dict[str, Callable[..., Any]] = {
    "cross-entropy": cross_entropy,
    "half the labels ignored": lambda z, y, _: cross_entropy(z, y.masked_fill(y % 2 == 0, -100)),
    "logits returned": lambda z, y, _: (cross_entropy(z, y), z),
    "sliced vocabulary": lambda z, y, _: cross_entropy(z[:, :-100], y // 2),
    "entropy and accuracy logged": with_metrics,
    "entropy trained": entropy_bonus,
    "clipped policy": policy,
    "clipped policy, frozen head": policy,
    "KL to a teacher": forward_kl,
    "Jensen-Shannon": jensen_shannon,
}


def _by_torch(x: Tensor, w: Tensor, y: Tensor, *_: Tensor) -> Tensor:
    return F.linear_cross_entropy(x, w, y, options=torch.nn.LinearCrossEntropyOptions())


def _by_trl(x: Tensor, w: Tensor, y: Tensor, *_: Tensor) -> Tensor:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as columns

    return -ChunkedLogProbFunction.apply(x, w, None, y, 1.0, columns, None, 1.0, ())[0].mean()


def model_of(name: str) -> Callable[..., Any]:
    def model(x: Tensor, w: Tensor, y: Tensor, x2: Tensor, w2: Tensor) -> Any:
        return HEADS[name](
            F.linear(x, w), y, F.linear(x2, w2) if HEADS[name] in (forward_kl, jensen_shannon) else None
        )

    return model


def contenders(name: str) -> dict[str, Callable[..., Any]]:
    model = model_of(name)
    found = {
        "inductor": torch.compile(model, dynamic=False),
        "fusepass": torch.compile(
            model, backend="fusepass", dynamic=False, options={"fusepass.prefer": "memory"}
        ),
    }
    if name == "cross-entropy" and hasattr(F, "linear_cross_entropy"):
        found["F.linear_cross_entropy"] = _by_torch
    if name == "cross-entropy" and importlib.util.find_spec("trl"):
        found["TRL's chunked loss"] = _by_trl
    return found


def check(name: str, gradients: dict[str, tuple[Tensor, ...]], in_fp32: tuple[Tensor, ...]) -> None:
    """Inductor's error sets the limit, because rounding to bf16 moves whole rows across a clamp's bound."""
    for at, want in enumerate(in_fp32):
        errors = {
            each: (got[at] - want).double().norm() / want.double().norm() for each, got in gradients.items()
        }
        for each, error in errors.items():
            if not error <= max(1e-4, 3 * errors["inductor"]):
                raise AssertionError(f"{each} is off by {error:.1e} in a gradient of {name}")


def measure(
    name: str, size: tuple[int, int, int], device: str, dtype: torch.dtype, rounds: int
) -> list[list[Any]]:
    """For each contender: the MiB that a step takes beyond its gradients, and with `rounds` its seconds."""
    torch.compiler.reset()
    torch.manual_seed(0)
    rows, depth, classes = size
    x, x2, w, w2 = (
        torch.randn(count, depth, device=device, dtype=dtype) for count in (rows, rows, classes, classes)
    )
    x, w, w2 = (
        x.requires_grad_(),
        (w / math.sqrt(depth)).requires_grad_("frozen" not in name),
        w2 / math.sqrt(depth),
    )
    y, leaves = (
        torch.randint(classes, (rows,), device=device),
        [each for each in (x, w) if each.requires_grad],
    )

    def step(model: Callable[..., Any]) -> tuple[Tensor, ...]:
        results = model(x, w, y, x2, w2)
        return torch.autograd.grad(results if torch.is_tensor(results) else results[0], leaves)

    steps = {each: functools.partial(step, model) for each, model in contenders(name).items()}
    first, seconds = {each: run() for each, run in steps.items()}, {each: list[float]() for each in steps}
    if device == "cpu":
        check(name, first, step(lambda *_: model_of(name)(x.float(), w.float(), y, x2.float(), w2.float())))
    del first

    def timed(each: str) -> None:
        start = time.perf_counter()
        steps[each]()
        seconds[each].append(time.perf_counter() - start)

    peak_bytes, gradients = (cpu if device == "cpu" else cuda).peak_bytes, sum(each.nbytes for each in leaves)
    extra = {each: (peak_bytes(functools.partial(timed, each)) - gradients) / 2**20 for each in steps}
    for each in [*steps] * (rounds - 1):
        timed(each)
    times = {each: statistics.median(own) if rounds else math.nan for each, own in seconds.items()}
    return [
        [
            name,
            each,
            extra[each],
            extra[each] / extra["inductor"],
            times[each],
            times["inductor"] / times[each],
        ]
        for each in steps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("heads", nargs="*", metavar="head", help=f"of: {', '.join(HEADS)}")
    parser.add_argument("--device", choices=["cpu", "stub"], default="cpu")
    parser.add_argument("--bf16", action="store_true", help="in place of fp32 on a CPU")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each contender on a CPU")
    options = parser.parse_args()
    if unknown := set(options.heads) - HEADS.keys():
        parser.error(f"there is no head {unknown.pop()!r}")
    on_cpu = options.device == "cpu"
    device, dtype = (
        "cpu" if on_cpu else "cuda",
        torch.float32 if on_cpu and not options.bf16 else torch.bfloat16,
    )
    columns = ["head", "", "extra MiB", "of Inductor's", "seconds", "speed-up"]
    with contextlib.nullcontext() if on_cpu else libraries.for_new_processes():
        worker = Worker(options.device, timeout=900)
        for model, size in list(SIZES.items())[:1] if on_cpu else list(SIZES.items())[1:]:
            print(f"\n{model}: {' x '.join(map(str, size))}")
            for name in options.heads or HEADS:
                rows = worker.run(measure, name, size, device, dtype, options.rounds * on_cpu)
                print(
                    tabulate(
                        [row[: 6 if on_cpu else 4] for row in rows],
                        columns,
                        "plain",
                        floatfmt=("", "", ".0f", ".3f", ".2f", ".2f"),
                    ),
                    flush=True,
                )
        worker.close()


if __name__ == "__main__":
    main()
