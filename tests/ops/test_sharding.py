"""The fused ops on DTensors. Each function whose name is not a test's runs on all four ranks."""

import contextlib
import itertools
import random
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing import assert_close

import fusepass
from fusepass.epilogue.text import parse
from fusepass.ops.dtensor.linearity import addends
from fusepass.ops.gemm import MANY, OVERLOADS, overload_for, run_fused
from fusepass.testing import Recorder
from tests.heads import LOSSES, head_inputs
from tests.helpers import ROOT, export, randn
from tests.ranks import TIMEOUT, group, mesh_of

PLACEMENTS = {"R": Replicate(), "P": Partial(), "0": Shard(0), "1": Shard(1), "2": Shard(2)}


class Case(NamedTuple):
    text: str
    shapes: list


def combined(kind, step, *shapes):
    return Case(f"v1; s0: {kind}; t0 = {step}(acc, s0); t1 = gelu(t0); store t1", list(shapes))


MATRICES, SEQUENCES = [(8, 4), (4, 8)], [(4, 4, 4), (4, 8)]
CASES = {
    "row": combined("row", "bias", *MATRICES, (8,)),
    "column": combined("column", "mul", *MATRICES, (8, 1)),
    "tile": combined("tile", "mul", *MATRICES, (8, 8)),
    "scalar": combined("scalar", "mul", *MATRICES, ()),
    "vector": combined("row", "bias", (4,), (4, 8), (1, 8)),
    "sequence": combined("row", "bias", *SEQUENCES, (8,)),
    "flat side": combined("tile", "add", *SEQUENCES, (16, 8)),
    "flat a": combined("tile", "add", (16, 4), (4, 8), (4, 4, 8)),
    "uneven": combined("tile", "add", (3, 5, 3), (3, 5), (3, 5, 5)),
    "uneven flat side": combined("column", "mul", (3, 2, 4), (4, 8), (6, 1)),
    "groups": combined("groups", "add", *SEQUENCES, (4, 1, 8)),
    "odd groups": combined("groups", "add", (12, 4), (4, 8), (3, 8)),
    "experts": combined("groups", "bias", (4, 6, 4), (4, 4, 8), (4, 1, 8)),
    "linear": Case(
        "v1; s0: row; s1: scalar; s2: tile; t0 = bias(acc, s0); t1 = mul(t0, s1); t2 = sub(s2, t1); store t2",
        [*MATRICES, (8,), (), (8, 8)],
    ),
    "colsum": Case("v1; s0: tile; t0 = relu_grad(acc, s0); store t0; colsum t0", [*MATRICES, (8, 8)]),
    "gated": Case("v1; t0 = silu(acc); t1 = mul(t0, acc2); store t1", [*MATRICES, (4, 8)]),
    "softmax": Case("v2; s0: row; t0 = bias(acc, s0); log_softmax t0", [*MATRICES, (8,)]),
    "row sums": Case(
        "v2; s0: row; t0 = bias(acc, s0); rowmax t0; rowsumexp t0; rowsum t0", [*SEQUENCES, (8,)]
    ),
    "joined": Case("v1; t0 = tanh(acc); store t0, acc; colsum t0, acc", MATRICES),
    "interleaved": Case("v4; interleaved; t0 = tanh(acc); store t0, acc; colsum t0, acc", MATRICES),
    "adapter": Case(
        "v4; s0: left; s1: right; t0 = add(acc, s0); t1 = gelu(t0); store t1", [*MATRICES, (8, 2), (2, 8)]
    ),
}

# A word is one tensor, with a letter for each mesh dimension. Then the collectives of the forward.
TABLE = [
    ("row", "R R R", "R", 0),
    ("row", "0 R R", "0", 0),
    ("row", "R 1 0", "1", 0),
    ("row", "R 1 R", "1", 0),
    ("row", "0 R 0", "0", 1),
    ("row", "1 0 R", "R", 1),
    ("row", "P R R", "R", 1),
    ("row", "R R P", "R", 1),
    ("row", "0R R1 R0", "01", 0),
    ("row", "00 RR RR", "00", 0),
    ("row", "01 R0 RR", "0R", 1),
    ("column", "0 R 0", "0", 0),
    ("column", "R 1 R", "1", 0),
    ("tile", "0 R 0", "0", 0),
    ("tile", "R 1 1", "1", 0),
    ("tile", "R R 0", "0", 0),
    ("tile", "0R R1 01", "01", 0),
    ("scalar", "0R R1 RR", "01", 0),
    ("vector", "R 1 1", "0", 0),
    ("sequence", "1 R R", "1", 0),
    ("sequence", "01 RR RR", "01", 0),
    ("sequence", "0R R1 R0", "02", 0),
    ("flat side", "0 R 0", "0", 0),
    ("flat side", "1 R R", "1", 0),
    ("flat a", "0 R 0", "0", 0),
    ("flat a", "0 R 1", "0", 1),
    ("uneven", "01 RR 01", "01", 0),
    ("uneven", "00 RR 00", "00", 0),  # the last rank has no rows
    ("uneven flat side", "0 R 0", "0", 1),
    ("groups", "0 R 0", "0", 0),
    ("groups", "1 R R", "1", 0),
    ("groups", "01 RR 0R", "01", 0),
    ("odd groups", "0 R R", "0", 0),
    ("odd groups", "0 R 0", "0", 1),
    ("experts", "0 0 0", "0", 0),
    ("experts", "0R 02 02", "02", 0),
    ("linear", "1 0 R R R", "P", 0),
    ("linear", "1 0 P R P", "P", 0),
    ("linear", "11 00 RR RR RR", "PP", 0),
    ("colsum", "0 R 0", "0 P", 0),
    ("colsum", "R 1 1", "1 0", 0),
    ("colsum", "1 0 R", "P P", 0),
    ("colsum", "0R R1 01", "01 P0", 0),
    ("gated", "0R R1 R1", "01", 0),
    ("gated", "1 0 0", "R", 2),
    ("joined", "0 R", "0 P", 0),
    ("adapter", "0 R 0 R", "0", 0),
    ("adapter", "R 1 R 1", "1", 0),
    ("softmax", "0 R R", "0", 0),
    ("softmax", "R 1 0", "R", 2),
    ("row sums", "1 R R", "1 1 1", 0),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with group(4, tmp_path_factory.mktemp("ranks")) as run:
        yield run


def placed(whole, word):
    """A leaf DTensor. The parts of a partial sum differ, so that no step may treat one as a copy."""
    mesh, placements = mesh_of(*[2] * len(word)), [PLACEMENTS[letter] for letter in word]
    held = [PLACEMENTS[letter] for letter in word.replace("P", "R")]
    local = distribute_tensor(whole.detach(), mesh, held, src_data_rank=None).to_local()
    for dim, letter in enumerate(word):
        if letter == "P":
            local = local * (3, -2)[mesh.get_local_rank(dim)]
    x = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
    return x.requires_grad_(whole.requires_grad)


def word_of(x):
    letters = {placement: letter for letter, placement in PLACEMENTS.items()}
    return "".join(letters[placement] for placement in x.placements)


def fused(text, *tensors):
    count = 2 + parse(text).is_gated
    return run_fused(tensors[:count], tensors[count:], text)


def compare(case, words, dtype=torch.float64):
    """Holds values and gradients to the unsharded op's. Gives the results' placements and the collectives."""
    wholes = randn(*case.shapes, dtype=dtype)
    parts = list(map(placed, wholes, words.split()))
    with CommDebugMode() as collectives:
        results = fused(case.text, *parts)
    expected = fused(case.text, *wholes)
    trained = [index for index, y in enumerate(expected) if y.requires_grad]
    upstream = [torch.randn_like(expected[index]) for index in trained]
    scattered = [placed(g, random.Random(words).choice("RP0") * parts[0].device_mesh.ndim) for g in upstream]
    found = [
        *results,
        *torch.autograd.grad([results[at] for at in trained], parts, scattered, allow_unused=True),
    ]
    wanted = [
        *expected,
        *torch.autograd.grad([expected[at] for at in trained], wholes, upstream, allow_unused=True),
    ]
    gathered = [None if x is None else x.full_tensor() for x in found]
    assert_close(gathered, wanted, msg=lambda error: f"{words}: {error}")
    return " ".join(map(word_of, results)), collectives.get_total_counts()


def penalise(name, words):
    """The gradients of a penalty on the gradients."""
    wholes = randn(*CASES[name].shapes, dtype=torch.float64)
    found = []
    for tensors in (list(map(placed, wholes, words.split())), wholes):
        loss = sum((y * y).sum() for y in fused(CASES[name].text, *tensors))
        grads = torch.autograd.grad(loss, tensors, create_graph=True)
        found.append(torch.autograd.grad(sum((grad * grad).sum() for grad in grads), tensors))
    assert_close([x.full_tensor() for x in found[0]], found[1])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("row", "0R R1 R0"),
        ("row", "1 0 R"),
        ("linear", "1 0 R R R"),
        ("gated", "0 R R"),
        ("softmax", "R 1 0"),
    ],
)
def test_second_derivatives(ranks, name, words):
    ranks(penalise, name, words)


def overwrite(which):
    text = "v1; s0: tile; t0 = add(acc, s0); t1 = relu(t0); store t1"
    leaves = list(map(placed, randn(*CASES["tile"].shapes, dtype=torch.float64), "0R0"))
    tensors = dict(zip(("input", "weight", "residual"), (x * 1 for x in leaves), strict=True))
    (tensors["result"],) = fused(text, *tensors.values())
    wanted = torch.autograd.grad(tensors["result"].sum(), leaves, retain_graph=True)
    tensors[which].mul_(1)
    loss = tensors.pop("result").sum()
    tensors.clear()
    assert_close(*([x.full_tensor() for x in grads] for grads in (torch.autograd.grad(loss, leaves), wanted)))


def test_overwriting_a_dtensor_is_an_error_only_if_the_backward_reads_it(ranks):
    ranks(overwrite, "residual")
    for which in ("input", "weight", "result"):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            ranks(overwrite, which)


def sharded_loss(name, words):
    wholes = head_inputs("cpu", rows=(4, 6), classes=8)
    module = fusepass.fuse(export(LOSSES[name], *wholes)).graph_module
    parts = list(map(placed, wholes, words.split()))
    (loss,), expected = module(*parts), LOSSES[name](*wholes)
    found = [loss, *torch.autograd.grad(loss, parts[:3])]
    assert_close([x.full_tensor() for x in found], [expected, *torch.autograd.grad(expected, wholes[:3])])


@pytest.mark.parametrize("words", ["0 R R 0", "R 0 0 R"], ids=["by batch", "by class"])
@pytest.mark.parametrize("name", ["plain", "shifted logits"])
def test_loss(ranks, name, words):
    ranks(sharded_loss, name, words)


@pytest.mark.parametrize(("name", "words", "results", "collectives"), TABLE)
def test_placements(ranks, name, words, results, collectives):
    assert ranks(compare, CASES[name], words) == [(results, collectives)] * 4


@pytest.mark.parametrize("name", CASES)
def test_any_placement_gives_the_unsharded_values(ranks, name):
    letters = ["RP" + "012"[: len(shape)] for shape in CASES[name].shapes]
    choices = random.Random(0)
    for dims in (1, 1, 2, 2, 2):
        ranks(compare, CASES[name], " ".join("".join(choices.choices(each, k=dims)) for each in letters))


def test_joined_halves_with_sharded_columns(ranks):
    ranks(compare, CASES["joined"], "0R R1")
    ranks(compare, CASES["interleaved"], "0R R1")
    ranks(compare, CASES["interleaved"]._replace(shapes=[(8, 4), (4, 5)]), "R 1")


def sharded_experts(words):
    wholes = *randn((8, 4), (2, 4, 8)), torch.tensor([7, 0, 3, 3]), torch.tensor([1, 4], dtype=torch.int32)
    found = []
    for tensors in list(map(placed, wholes, words.split())), wholes:
        (y,) = fused("v4; s0: gather; s1: row_ends; t0 = gelu(acc); store t0", *tensors)
        found.append([y, *torch.autograd.grad((y * y).sum(), tensors[:2])])
    assert_close([x.full_tensor() for x in found[0]], found[1])


@pytest.mark.parametrize("words", ["0 0 R R", "1 2 0 0"])
def test_experts_in_groups(ranks, words):
    ranks(sharded_experts, words)


def test_shards_run_the_kernels(ranks):
    assert ranks(compare, CASES["colsum"], "0R R1 01", torch.float32) == [("01 P0", 0)] * 4


def test_every_overload(ranks):
    seen = set()
    for last, count in itertools.product(("acc", "acc2"), range(1, 7)):
        outputs = ["store t0", "colsum t0"] * 3
        text = "; ".join([f"v1; t0 = mul(acc, {last})", *outputs[:count]])
        case = Case(text, MATRICES + [(4, 8)] * (last == "acc2"))
        words = " ".join(["0R", "R1", "R1"][: len(case.shapes)])
        assert ranks(compare, case, words) == [(" ".join((["01", "P0"] * 3)[:count]), 0)] * 4
        seen.add(overload_for(text))
    assert seen == set(OVERLOADS) - {MANY}


def test_epilogues_with_the_same_arguments_are_told_apart(ranks):
    for step, result in [("neg", "P"), ("relu", "R"), ("neg", "P")]:
        case = Case(f"v1; t0 = {step}(acc); store t0", MATRICES)
        assert ranks(compare, case, "1 0")[0][0] == result


def count_collectives(words):
    counts = []
    for function in (
        lambda *tensors: fused(CASES["row"].text, *tensors)[0],
        lambda a, b, bias: F.gelu(torch.addmm(bias, a, b)),
    ):
        wholes = randn(*CASES["row"].shapes, dtype=torch.float64)
        with CommDebugMode() as collectives:
            y = function(*map(placed, wholes, words.split()))
            y.backward(y.detach())
        counts.append(collectives.get_total_counts())
    return counts


@pytest.mark.parametrize(
    "words", ["0 R R", "R 1 0", "R 1 R", "1 0 R", "P R R", "0 1 0", "0R R1 R0", "01 R0 RR"]
)
def test_training_takes_no_more_collectives_than_unfused(ranks, words):
    ours, theirs = ranks(count_collectives, words)[0]
    assert ours <= theirs


def infer(mode):
    wholes = randn(*CASES["row"].shapes)
    for words, result in [("0R R1 R0", "01"), ("1 0 R", "R")]:
        parts = list(map(placed, wholes, words.split()))
        with mode():
            (y,), (expected,) = fused(CASES["row"].text, *parts), fused(CASES["row"].text, *wholes)
            assert (word_of(y), y.requires_grad) == (result, False)
            assert_close(y.full_tensor(), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(ranks, mode):
    ranks(infer, mode)


def compile_for_any_length():
    text, recorder = CASES["flat side"].text, Recorder()
    function = torch.compile(
        lambda a, b, side: torch.ops.fusepass.gemm_epilogue(a, b, [side], text), backend=recorder
    )
    for rows in (4, 6):
        wholes = randn((rows, 3, 4), (4, 8), (rows * 3, 8), dtype=torch.float64)
        a, b, side = map(placed, wholes, ["0", "R", "0"])
        torch._dynamo.mark_dynamic(a, 0)
        torch._dynamo.mark_dynamic(side, 0)
        y, (expected,) = function(a, b, side), fused(text, *wholes)
        found = [y, *torch.autograd.grad(y, (a, b, side), y)]
        assert_close(
            [x.full_tensor() for x in found], [expected, *torch.autograd.grad(expected, wholes, expected)]
        )
    return len(recorder.forward)


def test_symbolic_sizes(ranks):
    assert ranks(compile_for_any_length) == [1] * 4


def autocast(words):
    wholes = randn(*CASES["row"].shapes)
    with torch.autocast("cpu", torch.bfloat16):
        (y,) = fused(CASES["row"].text, *map(placed, wholes, words.split()))
    return y.dtype, y.to_local().dtype


@pytest.mark.parametrize("words", ["0 R R", "1 0 R"])
def test_autocast(ranks, words):
    assert ranks(autocast, words) == [(torch.bfloat16, torch.bfloat16)] * 4


def mix_with_plain(name, context=contextlib.nullcontext):
    a, b, side = (torch.randn(shape, dtype=torch.float64) for shape in CASES[name].shapes)
    with context():
        (y,) = fused(CASES[name].text, placed(a, "0"), placed(b, "R"), side)
    assert_close(y.full_tensor(), fused(CASES[name].text, a, b, side)[0])


def mix_with_plain_implicitly(name):
    mix_with_plain(name, implicit_replication)


def mix_meshes():
    fused("v1; store acc", placed(torch.ones(2, 2), "0"), placed(torch.ones(2, 2), "RR"))


def test_plain_tensors_count_as_replicated_only_where_dtensor_allows(ranks):
    ranks(mix_with_plain, "scalar")
    ranks(mix_with_plain_implicitly, "row")
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        ranks(mix_with_plain, "row")


def test_two_meshes_are_refused(ranks):
    with pytest.raises(ValueError, match="on one mesh"):
        ranks(mix_meshes)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("t0 = bias(acc, s0); t1 = mul(s1, t0)", {0}),
        ("t0 = mul(s0, s1); t1 = add(acc, t0)", {0}),
        ("t0 = gelu_slope(s0); t1 = gelu_grad(acc, t0)", set()),
        ("t0 = add(acc, acc2); t1 = div(t0, 3)", set()),
        ("t0 = gt(s0, 0); t1 = where(t0, acc, s1)", {1}),
        ("t0 = gt(s0, 0); t1 = where(t0, acc, 1)", None),
        ("t0 = gt(acc, 0); t1 = where(t0, s0, s1)", None),
        ("t0 = add(acc, s0); t1 = mul(t0, s0)", None),
        ("t0 = add(acc, s0); t1 = add(t0, 1)", None),
        ("t0 = neg(acc); t1 = div(s0, t0)", None),
        ("t0 = neg(acc); t1 = mul(t0, acc2)", None),
        ("t0 = bias(acc, s0); t1 = relu(t0)", None),
    ],
)
def test_which_epilogues_are_linear(steps, expected):
    assert addends(parse(f"v1; s0: row; s1: tile; {steps}; store t1")) == expected


def test_the_rule_arrives_with_dtensor():
    """The ranks above import DTensor before fusepass. This imports it after."""
    script = """
import sys, torch, unittest.mock
with unittest.mock.patch("importlib.metadata.entry_points", return_value=["as if installed"]):
    import fusepass
assert "torch.distributed.tensor" not in sys.modules
from torch.distributed.tensor import Shard, init_device_mesh, ones
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
mesh = init_device_mesh("cpu", (2,))
with torch.inference_mode():
    a, b = ones(4, 2, device_mesh=mesh, placements=[Shard(0)]), ones(2, 2, device_mesh=mesh)
    assert torch.ops.fusepass.gemm_epilogue(a, b, [], "v1; store acc").placements == (Shard(0),)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=TIMEOUT)
