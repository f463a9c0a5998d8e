"""`fuse` and `unfuse` change a program's graph, and nothing else about it."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fusepass
from fusepass.testing import count_nodes
from tests.helpers import export

DYNAMIC = Dim.DYNAMIC


class Model(torch.nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.up, self.tail, self.scale = torch.nn.Linear(16, 32), tail, torch.full((32,), 0.5)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x, *, labels):
        self.calls += 1
        return self.tail(self, x, labels)


def padded(model, x, labels):
    h = F.gelu(model.up(x)) * model.scale
    return (F.pad(h, (0, 0, 0, -x.shape[1] % 8)) if x.shape[1] % 8 else h).mean(1)


def gated(model, x, labels):
    gate, up = model.up(x).chunk(2, -1)
    return F.silu(gate) * up + x


TAILS = {
    "branch on a length": padded,
    "gated": gated,
    "batched": lambda model, x, labels: torch.relu(x @ x.mT * 0.5),
    "sliced": lambda model, x, labels: F.gelu(model.up(x[:, 1:])).transpose(0, 1),
    "softmax": lambda model, x, labels: model.up(x).log_softmax(-1),
    "shifted loss": lambda model, x, labels: F.cross_entropy(
        model.up(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    ),
    "transposed loss": lambda model, x, labels: F.cross_entropy(model.up(x).transpose(1, 2), labels),
}


def exported(tail):
    sizes, labels = (
        {0: Dim("batch", max=64) if tail is padded else DYNAMIC, 1: DYNAMIC},
        torch.randint(32, (3, 24)),
    )
    shapes = {"x": sizes, "labels": sizes}
    return export(Model(tail), torch.randn(3, 24, 16), kwargs={"labels": labels}, dynamic_shapes=shapes)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


def fields(program):
    """Every attribute. Tensors count by identity, and the graph by all but its nodes."""
    found = dict(vars(program))
    module, signature = found.pop("_graph_module"), found.pop("_graph_signature")
    for name in ("_state_dict", "_constants"):
        found[name] = {key: id(x) for key, x in found[name].items()}
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    sizes = inputs[-1].fake_mode.shape_env
    return found | {
        "_example_inputs": id(found["_example_inputs"]),
        "inputs": (signature.input_specs, [repr(x) for x in inputs]),
        "outputs": [(spec.kind, spec.target, type(spec.arg)) for spec in signature.output_specs],
        "meta": {key: value for key, value in module.meta.items() if "fusepass" not in key},
        "guards": [str(guard.expr) for guard in sizes.guards],
        "ranges": dict(sizes.var_to_range),
    }


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["fresh", "loaded"])
@pytest.mark.parametrize("name", TAILS)
def test_every_field_survives_and_no_guard_is_added(name, prepare):
    program = prepare(exported(TAILS[name]))
    program.note = "a caller's own"
    for rewrite, count in ((fusepass.fuse, 1), (fusepass.unfuse, 0)):
        before, result = fields(program), rewrite(program)
        assert sum(n for key, n in count_nodes(result).items() if key.startswith("fusepass.")) == count
        assert fields(result) == fields(program) == before
        program = prepare(result)


@pytest.mark.parametrize("rewrite", [fusepass.fuse, fusepass.unfuse])
def test_a_loaded_program_still_refuses_the_length_of_its_other_branch(rewrite):
    program = reloaded(exported(padded))
    rewritten = rewrite(program)
    for module in (rewritten.module(), reloaded(rewritten).module()):
        x, labels = torch.randn(2, 16, 16), torch.zeros(2, 16, dtype=torch.int64)
        torch.testing.assert_close(module(x, labels=labels), program.module()(x, labels=labels))
        with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed.*% 8"):
            module(x[:, :9], labels=labels[:, :9])
