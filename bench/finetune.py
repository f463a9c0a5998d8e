"""Fine-tunes a model in fp32 from one seed, under Inductor and `fusepass.prepare`, and compares the losses.

    python -m bench.finetune smollm2
    python -m bench.finetune minilm

It fails if they differ by more than `ALLOWED` at any step. MiniLM has dropout, so its masks must agree too.
"""

import argparse
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import fusepass
from fusepass.benchmark.models import MINILM, SMOLLM2

ALLOWED = 1e-3
MODELS = {"smollm2": SMOLLM2, "minilm": MINILM}


def batches(name: str, *shape: int) -> tuple[Tensor, Tensor]:
    """Passages of Python's language reference, which is at hand wherever this runs, and the topic of each."""
    texts = AutoTokenizer.from_pretrained(name)(list(topics.values()), verbose=False).input_ids
    tokens = torch.tensor([token for text in texts for token in text])
    topic = torch.tensor([number for number, text in enumerate(texts) for _ in text])
    *rows, length = shape
    starts = torch.randint(len(tokens) - length, rows, generator=torch.Generator().manual_seed(0))
    return tokens[starts[..., None] + torch.arange(length)], topic[starts]


def load(name: str) -> Any:
    torch.manual_seed(0)
    if name == MINILM:
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(topics))
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)


def fine_tune(model: Any, compiler: Callable[[Any], Any], data: Tensor, labels: Tensor) -> Tensor:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
    compiled = compiler(model.to(data.device).train())
    for step, (tokens, wanted) in enumerate(zip(data, labels, strict=True)):
        torch.manual_seed(step)
        loss = compiled(tokens, labels=wanted).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="smollm2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    name = MODELS[args.model]
    data, topic = (x.to(args.device) for x in batches(name, args.steps, args.batch, args.length))
    labels = topic if name == MINILM else data
    inductor, fused = (
        fine_tune(load(name), each, data, labels) for each in (torch.compile, fusepass.prepare)
    )
    differences = (inductor - fused).abs()
    rows = zip(range(1, args.steps + 1), inductor, fused, differences, strict=True)
    print(tabulate(rows, ["step", "Inductor", "fusepass", "difference"], floatfmt=("", ".5f", ".5f", ".1e")))
    print(fusepass.backend_report())
    print(f"Largest difference: {differences.max():.1e}")
    if not differences.max() <= ALLOWED:
        sys.exit(f"The loss curves differ by more than {ALLOWED}.")


if __name__ == "__main__":
    main()
