"""Fine-tunes SmolLM2-135M in fp32 with and without `fusepass.prepare`, and compares the loss curves.

    python -m bench.finetune

It fails if they differ by more than `ALLOWED` at any step.
"""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusepass
from bench import cpu, cuda
from fusepass.benchmark.models import SMOLLM2

ALLOWED = 1e-3


class Curve(NamedTuple):
    losses: list[float]
    peak_bytes: int  # of one forward and backward, with the gradients


def batches(steps: int, batch: int, length: int) -> Tensor:
    """Python's language reference is at hand wherever this runs. It repeats if it is too short."""
    lines = AutoTokenizer.from_pretrained(SMOLLM2)("\n".join(topics.values()).splitlines(keepends=True))
    tokens = torch.tensor([token for line in lines.input_ids for token in line])
    return tokens[torch.arange(steps * batch * length) % len(tokens)].view(steps, batch, length)


def fine_tune(model: Any, data: Tensor) -> Curve:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
    for tokens in data:
        losses.append(forward_and_backward(model, tokens))
        optimizer.step()
        optimizer.zero_grad()
    measure = cuda.peak_bytes if data.is_cuda else cpu.peak_bytes
    return Curve(losses, measure(lambda: (forward_and_backward(model, data[0]), model.zero_grad())))


def forward_and_backward(model: Any, tokens: Tensor) -> float:
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    data = batches(args.steps, args.batch, args.length).to(args.device)

    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(args.device).train()

    eager, fused = fine_tune(load(), data), fine_tune(fusepass.prepare(load()), data)
    differences = (torch.tensor(eager.losses) - torch.tensor(fused.losses)).abs()
    rows = zip(range(1, args.steps + 1), eager.losses, fused.losses, differences.tolist(), strict=True)
    print(tabulate(rows, ["step", "eager", "fusepass", "difference"], floatfmt=("", ".5f", ".5f", ".1e")))
    print(fusepass.backend_report())
    print(f"Largest difference: {differences.max():.1e}")
    print(f"Peak MiB: {eager.peak_bytes / 2**20:.0f} in eager, {fused.peak_bytes / 2**20:.0f} with fusepass")
    if not differences.max() <= ALLOWED:
        sys.exit(f"The loss curves differ by more than {ALLOWED}.")


if __name__ == "__main__":
    main()
