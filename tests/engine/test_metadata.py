"""What a pass leaves behind: true metadata, a valid program, and its input as it was."""

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.benchmark.reference_network import ReferenceNetwork, reference_inputs
from fusepass.engine.pattern import Pattern
from fusepass.testing import Recorder, count_nodes
from tests.helpers import FUSED, export, mlp
from tests.metadata import wrong_metadata


@pytest.fixture(scope="module", params=["as exported", "decomposed"])
def program(request):
    inputs = reference_inputs(2, 3, 8, dtype=torch.float16, device="cpu")
    exported = export(ReferenceNetwork(F.gelu, 8).half(), *inputs)
    return exported.run_decompositions() if request.param == "decomposed" else exported


def snapshot(program):
    nodes = [(node.format_node(), dict(node.meta)) for node in program.graph.nodes]
    return repr((nodes, program.graph_signature, program.graph_module.code, program.graph_module.meta.keys()))


def test_every_value_is_described_truly(program):
    args = (*program.state_dict.values(), *program.example_inputs[0])
    fused = fusepass.fuse(program)
    assert count_nodes(fused)[FUSED] == 3
    for each in (fused, fusepass.unfuse(fused)):
        each.validate()
        assert wrong_metadata(each.graph_module, args) == []


@pytest.mark.parametrize("act", [torch.nn.GELU, torch.nn.ReLU])
def test_so_is_every_value_of_a_compiled_training_step(act):
    recorder = Recorder()
    torch.compile(mlp(act()), backend=recorder)(torch.randn(2, 3, 16))
    for module in recorder.forward + recorder.backward:
        vals = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        args = [torch.empty_strided(val.shape, val.stride(), dtype=val.dtype).zero_() for val in vals]
        assert count_nodes(module)[FUSED] == 1
        assert wrong_metadata(module, args) == []


def test_source_lines_and_module_stacks_survive(program):
    fused = fusepass.fuse(program)
    for each in (fused, fusepass.unfuse(fused)):
        calls = [node for node in each.graph.nodes if node.op == "call_function"]
        assert all("reference_network.py" in node.meta["stack_trace"] for node in calls)
        assert all(node.meta["nn_module_stack"] for node in calls)
        assert [row["module"] for row in fusepass.explain(each)][:3] == ["up", "down", "side"]


def test_fusing_twice_is_fusing_once(program):
    once = fusepass.fuse(program)
    assert fusepass.fuse(once).graph_module.code == once.graph_module.code


def test_the_input_is_untouched_even_when_a_pattern_raises(program):
    def broken(node, context):
        raise ZeroDivisionError

    before = snapshot(program)
    fusepass.unfuse(fusepass.fuse(program))
    fusepass.explain(program)
    with pytest.raises(ZeroDivisionError):
        fusepass.fuse(program, [*fusepass.DEFAULT_PATTERNS, Pattern("broken", broken)])
    assert snapshot(program) == before
