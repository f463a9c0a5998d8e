"""Times the pass on the CPU, on deep graphs and wide ones, of 100 and 1,000 layers or branches."""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch._inductor.decomposition import select_decomp_table
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from tqdm import tqdm

import fusepass
from bench.results import describe, machine
from fusepass.frontends.export.programs import copy_module, module_of
from fusepass.frontends.passes import fuse_products

HIDDEN, HEADS = 64, 4
SHAPE = (2, 16, HIDDEN)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.up, self.down = nn.Linear(HIDDEN, 4 * HIDDEN), nn.Linear(4 * HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def exported(layers: int) -> ExportedProgram:
    return torch.export.export(nn.Sequential(*(Block() for _ in range(layers))), (torch.randn(SHAPE),))


class Branches(nn.Module):
    def __init__(self, count: int, join: Callable[[Tensor, Iterator[Tensor]], Any]) -> None:
        super().__init__()
        self.layers, self.join = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(count)), join

    def forward(self, x: Tensor) -> Any:
        x = 2 * x  # a step, which each branch could also compute for itself
        return self.join(x, (F.gelu(layer(x)) for layer in self.layers))


def summed(branches: int) -> ExportedProgram:
    return torch.export.export(Branches(branches, lambda x, ys: sum(ys)), (torch.randn(SHAPE),))


def readers(branches: int) -> ExportedProgram:
    """Each product and each epilogue reads one tensor, and each branch is an output."""
    return torch.export.export(Branches(branches, lambda x, ys: [y + x for y in ys]), (torch.randn(SHAPE),))


def training(layers: int) -> GraphModule:
    """Every forward, then every backward in reverse. Copying one traced layer saves minutes of tracing."""
    traced = _traced_step().graph
    x, upstream, *_ = traced.find_nodes(op="placeholder")
    y, x_grad, *weight_grads = traced.output_node().args[0]
    nodes = [node for node in traced.nodes if node.op == "call_function"]
    forward, backward = nodes[: nodes.index(y) + 1], nodes[nodes.index(y) + 1 :]

    graph = Graph()
    value, grad = graph.node_copy(x), graph.node_copy(upstream)
    weights = traced.find_nodes(op="placeholder")[2:]
    copies = [{weight: _placeholder(graph, weight, layer) for weight in weights} for layer in range(layers)]
    for copied in copies:
        copied[x] = value
        value = _append(graph, forward, copied)[y]
    for copied in reversed(copies):
        copied[upstream] = grad
        grad = _append(graph, backward, copied)[x_grad]
    graph.output([value, grad, *(copied[each] for copied in copies for each in weight_grads)])
    return GraphModule(nn.Module(), graph)


def _traced_step() -> GraphModule:
    """One layer's forward and backward, decomposed as Inductor does it."""
    block = Block()
    names = list(block.state_dict())

    def step(x: Tensor, upstream: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        y = torch.func.functional_call(block, dict(zip(names, weights, strict=True)), x)
        return y, *torch.autograd.grad(y, (x, *weights), upstream)

    inputs = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE), *block.parameters()
    traced = make_fx(step, select_decomp_table(), tracing_mode="fake")(*inputs)
    traced.graph.eliminate_dead_code()
    return traced


def _placeholder(graph: Graph, like: Node, layer: int) -> Node:
    node = graph.placeholder(f"{like.name}_layer_{layer}")
    node.meta = dict(like.meta)
    return node


def _append(graph: Graph, nodes: list[Node], copied: dict[Node, Node]) -> dict[Node, Node]:
    for node in nodes:
        copied[node] = graph.node_copy(node, copied.__getitem__)
    return copied


def _timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    gc.collect()  # the collector stays on, as it is for users, but gets no garbage from the round before
    start = time.process_time()
    result = function(*args)
    return time.process_time() - start, result


def measure(
    build: Callable[[int], ExportedProgram | GraphModule], layers: int, rounds: int
) -> dict[str, object]:
    fusepass.fuse(build(1))  # so that no round holds an import or one-time set-up
    program = build(layers)
    module = module_of(program)
    whole, alone = [], []
    for _ in range(rounds):
        whole.append(_timed(fusepass.fuse, program)[0])
        seconds, products = _timed(
            fuse_products, copy_module(module).graph, fusepass.DEFAULT_PATTERNS, "forward"
        )
        alone.append(seconds)
    return {
        "graph": build.__name__,
        "size": layers,
        "nodes": len(module.graph.nodes),
        "products fused": f"{sum(each.row['fused'] is not None for each in products)} of {len(products)}",
        "pass alone, CPU s": median(alone),
        "fusepass.fuse, CPU s": median(whole),
    }


GRAPHS = {build.__name__: build for build in (exported, training, summed, readers)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.pass_time", description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[100, 1000], help="or branches")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--rounds", type=int, default=3, help="the table has their median")
    args = parser.parse_args(argv)
    jobs = [(GRAPHS[name], layers) for name in args.graphs for layers in args.layers]
    rows = [measure(build, layers, args.rounds) for build, layers in tqdm(jobs, unit="graph")]
    print(describe(machine("cpu", tiny=False)), tabulate(rows, "keys", "github", floatfmt=".2f"), sep="\n\n")


if __name__ == "__main__":
    main()
