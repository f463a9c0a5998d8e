"""Counts how many of real models' MLP activations fuse, and checks their gradients. It runs on a CPU."""

import argparse
import sys
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from tqdm import tqdm

import fusepass
from bench.census_models import MODELS, Model
from fusepass.frontends.passes import REPORT
from fusepass.testing import count_nodes
from fusepass.testing.verification import Disagreement, verify

COLUMNS = [(route, precision) for route in ("export", "backend") for precision in ("fp32", "autocast")]


class Count(NamedTuple):
    forward: int
    backward: int
    problems: list[str]


class Tensors(nn.Module):
    """Calls a model, under autocast or not, and returns the tensors of its output."""

    def __init__(self, model: nn.Module, autocast: bool) -> None:
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        if not self.autocast:
            return _tensors(self.model(**inputs))
        with torch.autocast("cpu", torch.bfloat16):
            return _tensors(self.model(**inputs))


def _tensors(output: Any) -> list[Tensor]:
    return [x for x in (output.values() if hasattr(output, "keys") else [output]) if isinstance(x, Tensor)]


def count(model: Model, route: str, precision: str) -> Count:
    torch.manual_seed(0)
    built, inputs = model.build()
    module = Tensors(built.train(), precision == "autocast")
    subject = torch.export.export(module, (inputs,)) if route == "export" else module
    try:
        result, problems = verify(subject, (inputs,), backward=model.trains), []
    except Disagreement as error:
        result, problems = error.result, [str(error).splitlines()[0]]
    # An exported program has no backward graph, so there the pass gets its traced training step.
    backward = result.backward
    if route == "export" and model.trains:
        backward = [fusepass.fuse(_training_step(subject.module(), inputs))]
    found = _nodes_with(model.activation, result.forward), _nodes_with(f"{model.activation}_grad", backward)
    if min(found[: 1 + model.trains]) < model.mlps:
        rows = (row for graph in result.forward + backward for row in graph.meta[REPORT])
        problems += sorted({f"{row['module']}: {row['reason']}" for row in rows if row["reason"]})
    return Count(*found, problems)


def _training_step(module: nn.Module, inputs: dict[str, Tensor]) -> GraphModule:
    def step(parameters: dict[str, Tensor], inputs: dict[str, Tensor]) -> Any:
        outputs = [y for y in torch.func.functional_call(module, parameters, (inputs,)) if y.requires_grad]
        trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
        return torch.autograd.grad(outputs, trained, list(map(torch.randn_like, outputs)), allow_unused=True)

    return make_fx(step)(dict(module.named_parameters()), inputs)


def _nodes_with(word: str, graphs: list[GraphModule]) -> int:
    return sum(
        nodes
        for label, nodes in (count_nodes(graphs) if graphs else {}).items()
        if word in label.split("+")[1:]
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.census", description=__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"any of: {', '.join(MODELS)}; all by default"
    )
    names = parser.parse_args().models or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"no model is called {unknown[0]!r}")
    rows, notes = [], []
    for name in tqdm(names, disable=None):
        model = MODELS[name]
        counts = {column: count(model, *column) for column in COLUMNS}
        rows.append(
            [
                name,
                model.activation,
                model.mlps,
                *(f"{each.forward}, {each.backward}" for each in counts.values()),
            ]
        )
        notes += [
            f"{name}, {' '.join(column)}: {each}" for column in COLUMNS for each in counts[column].problems
        ]
    print(
        tabulate(
            rows, ["Model", "Activation", "Present", *(", ".join(column) for column in COLUMNS)], "github"
        )
    )
    print("\nEach cell: activations fused going forward, and going backward.")
    print("\n".join(notes) or "All of them fused, and every output and gradient meets the accuracy rule.")
    return bool(notes)


if __name__ == "__main__":
    sys.exit(main())
