"""Users' own activations and patterns, through public names only."""

import types

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import ALWAYS, FUSED, ROUTES, epilogues, export, mlp, python, randn, traced


def snake(x):
    return x + torch.sin(x) ** 2


def serf(x):
    return x * torch.erf(F.softplus(x))


def with_defaults(*patterns):
    return [*patterns, *fusepass.DEFAULT_PATTERNS]


@pytest.mark.parametrize("route", ["export", "decomposed", "compile"])
@pytest.mark.parametrize("act", [snake, serf, torch.nn.ELU(0.5)], ids=["snake", "serf", "elu"])
def test_an_activation_is_a_plain_function(act, route, device):
    def model(x, w, b, v):
        return F.linear(act(F.linear(x, w, b)), v)

    pattern = fusepass.activation(act)
    name, args = pattern.name, randn((2, 5, 8), (16, 8), (16,), (8, 16), device=device, dtype=torch.float16)
    assert count_nodes(export(model, *args))[name] == 1
    result = verify(traced(route, model, args), args, backward=True, patterns=with_defaults(pattern))
    assert_node_counts(result.forward, {f"matmul+bias+{name}": 1, name: 0})
    if route == "compile":
        assert_node_counts(result.backward, {FUSED: 1})
    # For ELU, some versions of the partitioner save a mask too, and then its gradient fuses step by step.
    if route == "compile" and name != "elu":
        assert_node_counts(result.backward, {f"matmul+{name}_grad+bias_grad": 1})
        assert epilogues(result.forward[0])[0].count("store") == 2


def test_an_activation_is_found_in_another_order_and_kept_before_a_norm():
    def model(x, w):
        h = x @ w
        return F.layer_norm(torch.sin(h) * torch.sin(h) + h, (8,))

    program = export(model, *randn((4, 8), (8, 8)))
    assert count_nodes(fusepass.fuse(program))[FUSED] == 0
    assert_node_counts(fusepass.fuse(program, [fusepass.activation(snake)]), {"matmul+snake": 1})


def test_a_saved_program_loads_and_trains_without_the_activations_file(tmp_path):
    x, w = randn((4, 8), (8, 8))
    fused = fusepass.fuse(export(lambda x, w: snake(x @ w), x, w), [fusepass.activation(snake)])
    torch.export.save(fused, tmp_path / "fused.pt2")
    script = """
import torch, fusepass
program = torch.export.load("fused.pt2")
x, w = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)
found, expected = program.module()(x, w), x @ w + torch.sin(x @ w) ** 2
torch.testing.assert_close(found, expected)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (found, expected)))
print(fusepass.explain(program)[0]["fused"])
"""
    assert python("-c", script, cwd=tmp_path, TRITON_INTERPRET="0").stdout.strip() == "matmul+snake"


WEIGHT = torch.ones(5)


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (lambda x: x, None, "'<lambda>' cannot name a pattern: pass name="),
        (F.gelu, None, "labels already use 'gelu'"),
        (lambda x: x.softmax(-1), "mine", "fused kernels cannot compute aten._softmax"),
        (lambda x: x * WEIGHT, "mine", "a tensor that it holds"),
        (lambda x: x if x.sum() > 0 else -x, "mine", "not a pointwise function of one tensor"),
        (lambda x, y: x * y, "mine", "not a pointwise function of one tensor"),
        (lambda x: (x, x), "mine", "must return one tensor"),
        (lambda x: (x > 0).float(), "mine", "has no gradient"),
        ("snake", None, "a function of one tensor, not 'snake'"),
    ],
)
def test_a_mistake_in_an_activation_is_reported_at_once(function, name, message):
    with pytest.raises(ValueError, match=message):
        fusepass.activation(function, name=name)


def norm_by_hand(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def is_vector(weight):
    return None if weight.dim() == 1 else "the weight is not a vector"


def rms_pattern(**changes):
    parts = {
        "match": norm_by_hand,
        "replacement": rms_norm,
        "example": randn((4, 8), (8,)),
        "guards": [is_vector],
    }
    return fusepass.pattern("rms_norm", **parts | changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_a_fusion_matches_any_rank_dtype_and_operand_order(route, dtype):
    def model(x, weight, w):
        return torch.relu(weight * (torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x) @ w)

    args = randn((2, 3, 16), (16,), (16, 16), dtype=dtype, grad=False)
    result = verify(traced(route, model, args), args, patterns=with_defaults(rms_pattern()))
    assert_node_counts(result.forward, {"rms_norm": 1, "matmul+relu": 1})
    assert [row["fused"] for row in result.report] == ["rms_norm", "matmul+relu"]


def test_a_fusion_that_holds_a_product(device):
    def two_steps(x, w, b):
        return F.linear(x, w) + b

    pattern = fusepass.pattern(
        "one_linear", two_steps, lambda x, w, b: F.linear(x, w, b), randn((4, 8), (6, 8), (6,))
    )
    args = randn((2, 5, 3), (7, 3), (7,), device=device)
    program = export(two_steps, *args, dynamic_shapes=(({0: torch.export.Dim("batch")}, None, None),))
    for form in (program, program.run_decompositions()):
        result = verify(
            form, randn((4, 5, 3), (7, 3), (7,), device=device), backward=True, patterns=[pattern]
        )
        assert_node_counts(result.forward, {"one_linear": 1, "aten.add": 0})
        assert {row["fused"] for row in result.report} == {"one_linear"}


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (norm_by_hand, (4, 8), "rms_norm: the weight is not a vector"),
        (
            lambda x, w: (x * (r := torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6)) * w, r),
            (8,),
            "also used outside",
        ),
        (
            lambda x, w: (h := x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6), x.zero_(), h * w)[2],
            (8,),
            "zero_",
        ),
    ],
)
def test_guards_and_the_engine_give_reasons(model, shape, reason):
    (row,) = fusepass.explain(export(model, *randn((4, 8), shape, grad=False)), patterns=[rms_pattern()])
    assert reason in row["reason"]


def test_other_constants_do_not_match():
    def model(x, weight):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight

    assert fusepass.explain(export(model, *randn((4, 8), (8,))), patterns=[rms_pattern()]) == []


def test_a_guard_cannot_fix_a_dynamic_size():
    pattern = rms_pattern(guards=[lambda x: None if x.shape[0] == 4 else "not four rows"])
    program = export(
        norm_by_hand, *randn((4, 8), (8,)), dynamic_shapes=(({0: torch.export.Dim("rows")}, None),)
    )
    assert (
        fusepass.explain(program, patterns=[pattern])[0]["reason"]
        == "rms_norm: a guard depends on a dynamic size; have it test only sizes that are static"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"replacement": lambda x, weight: F.layer_norm(x, (8,), weight)},
            "differs from the match on the example",
        ),
        ({"replacement": lambda x, w: x}, r"the replacement takes \['x', 'w'\]"),
        ({"replacement": lambda x, weight: x}, "returns one of its inputs"),
        ({"replacement": lambda x, weight: rms_norm(x.mul_(1), weight)}, "may write to one of its inputs"),
        ({"replacement": lambda x, weight: rms_norm(x, weight.detach())}, "has another gradient"),
        ({"match": lambda x, weight: x * 2}, "the match never uses weight"),
        ({"match": lambda x, weight: F.dropout(x) * weight}, "aten.dropout in the match is random"),
        ({"guards": [lambda scale: None]}, r"a guard takes \['scale'\]"),
        ({"guards": [lambda x: x.dim() == 2]}, "returned True; return None, or a reason"),
        ({"example": randn((4, 8))}, "one tensor for each of"),
        ({"example": randn((4, 8), (4, 8))}, "a guard refuses the example"),
    ],
)
def test_a_mistake_in_a_fusion_is_reported_at_once(changes, message):
    with pytest.raises(ValueError, match=message):
        rms_pattern(**changes)


def test_patterns_have_a_place_in_the_cache_key():
    def key(*patterns):
        return fusepass.inductor_pass(with_defaults(*patterns)).uuid()

    mine = [fusepass.activation(act, name="mine") for act in (snake, serf)]
    keys = [key(), *map(key, mine), key(rms_pattern()), key(rms_pattern(guards=[]))]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key(rms_pattern()) == keys[3]


@pytest.mark.parametrize(
    "source",
    [
        "def most(): return LIMIT",
        "def most(): return inner()\ndef inner(): return max(LIMIT for _ in 'x') if LIMIT else most()",
        "def most(limit=LIMIT): return limit",
        "class Limits:\n    @staticmethod\n    def most(): return LIMIT\ndef most(): return Limits.most()",
    ],
)
def test_the_cache_key_follows_a_guard_into_what_it_calls(source):
    def key(limit):
        helpers = types.ModuleType("helpers")
        exec(f"LIMIT = {limit}\n{source}", vars(helpers))
        pattern = rms_pattern(guards=[lambda weight: None if weight.dim() <= helpers.most() else "too many"])
        return pattern.fingerprint()

    assert key(1) == key(1) != key(2)


def test_patterns_through_the_backend(device):
    def model(x, weight, w):
        return snake(norm_by_hand(x, weight) @ w)

    args = randn((4, 16), (16,), (16, 16), device=device, grad=False)
    options = ALWAYS | {"fusepass.patterns": with_defaults(rms_pattern(), fusepass.activation(snake))}
    torch.testing.assert_close(torch.compile(model, backend="fusepass", options=options)(*args), model(*args))
    assert [row["fused"] for row in fusepass.backend_report()] == ["rms_norm", "matmul+snake"]


def test_fusepass_as_one_pass_of_someones_inductor(device):
    model, x = mlp(device=device), torch.randn(4, 16, device=device)
    compiled = torch.compile(
        model, options={"post_grad_custom_pre_pass": fusepass.inductor_pass(always=True)}
    )
    found, expected = (
        torch.autograd.grad(run(x).sum(), list(model.parameters())) for run in (compiled, model)
    )
    torch.testing.assert_close(found, expected)
    assert sum(row["fused"] is not None for row in fusepass.backend_report()) == 2


def test_a_recorder_takes_patterns():
    recorder = Recorder(patterns=[fusepass.activation(snake)])
    torch.compile(lambda x: snake(x @ x), backend=recorder)(torch.randn(8, 8))
    assert_node_counts(recorder, {"matmul+snake": 1})


def test_a_replacement_that_does_not_take_the_tensors_is_refused():
    example = randn((4, 8), (8, 6), (6,))
    pattern = fusepass.pattern(
        "one_addmm", lambda x, w, b: x @ w + b, lambda x, w, b: torch.addmm(b, x, w), example
    )
    report = fusepass.explain(
        export(lambda x, w, b: x @ w + b, *randn((2, 4, 8), (8, 6), (6,))), patterns=[pattern]
    )
    assert "the replacement does not take these tensors" in report[-1]["reason"]
    assert [
        row["fused"]
        for row in fusepass.explain(export(lambda x, w, b: x @ w + b, *example), patterns=[pattern])
    ] == ["one_addmm"]


def test_a_guard_that_fails_is_named():
    pattern = rms_pattern(guards=[lambda x: None if x.shape[1] else "empty"])
    with pytest.raises(ValueError, match=r"a guard of rms_norm failed on .*IndexError"):
        fusepass.fuse(export(norm_by_hand, *randn((8,), (8,))), [pattern])


def test_a_users_activation_hides_nothing_else():
    def my_gelu(x):
        return 0.5 * x * (1 + torch.erf(x / 2**0.5))

    fusepass.activation(my_gelu)
    assert_node_counts(export(my_gelu, torch.ones(4)), {"gelu": 1, "my_gelu": 1})
    patterns = with_defaults(fusepass.activation(lambda x: x * x, name="square"))
    program = export(lambda x, w, v: F.silu(x @ w) * (x @ v), *randn((4, 8), (8, 8), (8, 8)))
    assert_node_counts(fusepass.fuse(program, patterns), {"matmul+silu+gate": 1})


@pytest.mark.parametrize("route", ["export", "compile"])
def test_an_activation_that_works_in_place(route, device):
    act = torch.nn.ELU(inplace=True)
    model, args = mlp(act, device=device), randn((4, 16), device=device)
    result = verify(traced(route, model, args), args, backward=True, patterns=[fusepass.activation(act)])
    assert_node_counts(result.forward, {"matmul+bias+elu": 1})


def test_a_fusion_with_an_input_that_gives_only_its_dtype():
    def match(x, like):
        return x.cos().type_as(like)

    def replacement(x, like):
        return (-x).cos().type_as(like)

    args = torch.randn(4), torch.randn(4).half()
    patterns = [fusepass.pattern("mirrored", match, replacement, args)]
    program = export(match, *args)
    assert_node_counts(verify(program, patterns=patterns).forward, {"mirrored": 1})
    assert_node_counts(verify(program.run_decompositions(), patterns=patterns).forward, {"mirrored": 0})


def test_a_users_pattern_may_have_the_name_of_a_head():
    def match(x):
        return x.softmax(-1)

    args = (torch.randn(3, 4),)
    patterns = [fusepass.pattern("softmax", match, lambda x: x.log_softmax(-1).exp(), args)]
    assert_node_counts(verify(export(match, *args), patterns=patterns).forward, {"softmax": 1})
