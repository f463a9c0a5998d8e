"""Mixtures of experts, as transformers runs them."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes, verify
from tests.helpers import ALWAYS, check, epilogues, export, ops_run, randn, reasons

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")

BF16, GATED = torch.bfloat16, "fusepass.gated_epilogue"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 24, "num_local_experts": 4}
FAMILIES = {
    "Mixtral": (MixtralExperts, transformers.MixtralConfig),
    "Qwen3-MoE": (Qwen3MoeExperts, transformers.Qwen3MoeConfig),
    "gpt-oss": (GptOssExperts, transformers.GptOssConfig),
}
ROUTINGS = {
    "random": lambda tokens: torch.rand(tokens, 4).topk(2).indices,
    "two experts get all": lambda tokens: torch.tensor([1, 3]).repeat(tokens, 1),
    "lopsided": lambda tokens: torch.tensor([[0, 2]] * (tokens - 1) + [[1, 2]]),
}


def experts(family, dtype):
    kind, config = FAMILIES[family]
    module = kind(config(**SIZES, experts_implementation="grouped_mm"))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    return module.to(dtype)


def routed(dtype, routing="random", tokens=21, device="cpu"):
    x, weights = randn((tokens, 16), (tokens, 2), dtype=dtype, device=device)
    return x, ROUTINGS[routing](tokens).to(device), weights


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("Mixtral", BF16), ("Qwen3-MoE", torch.float32), ("gpt-oss", BF16), ("gpt-oss", torch.float32)],
    ids=str,
)
def test_the_gate_fuses_in_both_directions(family, dtype, route, each_target):
    module, act = experts(family, dtype).to(each_target), "quick_gelu" if family == "gpt-oss" else "silu"
    backward = {f"{act}_grad": 0, act: 0, "aten.cat": 0}
    result = check(route, module, routed(dtype, device=each_target), {GATED: 1, act: 0}, backward)
    (text,) = (text for text in epilogues(result.forward[0]) if "acc2" in text)
    # A compiled backward needs the gathered rows for the weights' gradient.
    assert ("row_ends" in text, "gather" in text) == (True, route == "export")


def test_inference_gathers_the_rows_in_the_kernel(in_cpp):
    module, args, recorder = experts("Mixtral", BF16), routed(BF16), Recorder()
    with torch.no_grad():
        torch.testing.assert_close(
            torch.compile(module, backend=recorder)(*args), module(*args), atol=0.5, rtol=0.05
        )
    assert_node_counts(recorder, {"matmul+gathered+grouped+silu+gate": 1, "aten.index": 0})


def test_a_new_routing_compiles_nothing_and_each_gives_the_same_bits_twice(in_cpp):
    module = experts("Qwen3-MoE", torch.float32)
    compiled = torch.compile(module, backend="fusepass", options=ALWAYS)

    def step(model, args):
        y = model(*args)
        return y, *torch.autograd.grad(y.square().sum(), [args[0], args[2], *module.parameters()])

    step(compiled, routed(torch.float32))
    with torch.compiler.set_stance("fail_on_recompile"):
        for routing in ROUTINGS:
            args = routed(torch.float32, routing)
            found = step(compiled, args)
            for x, again, wanted in zip(found, step(compiled, args), step(module, args), strict=True):
                assert torch.equal(x, again)
                assert (x - wanted).norm() <= 1e-5 * wanted.norm()
    assert any("grouped+silu+gate" in (row["fused"] or "") for row in fusepass.backend_report())
    with ops_run() as names:
        step(compiled, args)
    assert not [name for name in names if "grouped_mm" in name]


def weighted(x, w, ends, weights):
    return F.grouped_mm(x, w, offs=ends) * weights[:, None]


def grouped_arguments(ends, device="cpu"):
    x, w, weights = randn((19, 16), (len(ends), 16, 24), (19,), dtype=BF16, device=device)
    return x, w, torch.tensor(ends, dtype=torch.int32, device=device), weights


@pytest.mark.parametrize("ends", [[5, 5, 19], [0, 0, 19], [19, 19, 19], [1, 18, 19]], ids=str)
def test_the_routing_weight_joins_the_product(ends, each_target):
    check("export", weighted, grouped_arguments(ends, each_target), {"matmul+grouped+mul": 1})


def test_unfuse_gives_pytorchs_grouped_product_back():
    args = grouped_arguments([5, 5, 19])
    plain = fusepass.unfuse(fusepass.fuse(export(weighted, *args)))
    assert_node_counts(plain, {"aten._grouped_mm": 1, "fusepass.gemm_epilogue": 0})
    torch.testing.assert_close(plain.module()(*args), weighted(*args))


def test_second_derivatives(in_cpp):
    def by_loop(x, w, ends, weights):
        return torch.cat([x[:5] @ w[0], x[5:] @ w[2]]) * weights[:, None]

    def penalised(module):
        (grad,) = torch.autograd.grad(module(x, w, ends, weights).square().sum(), w, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, w, weights])

    x, w, ends, weights = args = grouped_arguments([5, 5, 19])
    fused = fusepass.fuse(export(weighted, *args)).module()
    x, w, weights = (each.detach().double().requires_grad_() for each in (x, w, weights))
    torch.testing.assert_close(penalised(fused), penalised(by_loop))


def test_a_token_that_does_not_exist_is_an_error(in_cpp):
    def gathering(x, w, ends, index):
        return F.grouped_mm(x[index], w, offs=ends).relu()

    *args, _ = grouped_arguments([1, 2, 3])
    fused = fusepass.fuse(export(gathering, *args, torch.tensor([0, 1, 2])))
    assert count_nodes(fused)["matmul+gathered+grouped+relu"] == 1
    assert verify(fused, (*args, torch.tensor([-1, 18, -19])), backward=True).nodes
    with pytest.raises(IndexError, match="out of bounds"):
        fused.module()(*args, torch.tensor([0, 19, 2]))


def test_a_batch_of_left_operands_is_left_alone():
    a, b = randn((3, 8, 16), (3, 16, 24), dtype=BF16)
    assert reasons(lambda a, b: F.grouped_mm(a, b).relu(), a, b) == [
        "fused kernels take a grouped product only with a 2-D left operand, int32 offsets and no bias"
    ]


@pytest.mark.parametrize("chosen", [1, 4])
@pytest.mark.parametrize("tokens", [1, 3])
def test_fewer_rows_than_experts(tokens, chosen, in_cpp):
    config = transformers.GptOssConfig(
        **SIZES | {"num_local_experts": 8}, experts_implementation="grouped_mm"
    )
    module = GptOssExperts(config)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    x, weights = randn((tokens, 16), (tokens, chosen))
    check("export", module, (x, torch.rand(tokens, 8).topk(chosen).indices, weights), {GATED: 1})


def activated(x, w, ends):
    return F.gelu(F.grouped_mm(x, w, offs=ends))


def test_a_single_expert_trains(in_cpp):
    args = *randn((40, 16), (1, 16, 24), dtype=BF16), torch.tensor([40], dtype=torch.int32)
    check("export", activated, args, {"gelu": 0})


@pytest.mark.parametrize("ends", [[32, 16, 48, 64], [-8, 16, 48, 64]], ids=["backwards", "negative"])
def test_offsets_that_would_make_groups_overlap_are_an_error(ends, each_target):
    args = (
        *randn((64, 16), (4, 16, 24), dtype=BF16, device=each_target),
        torch.tensor(ends).int().to(each_target),
    )
    if args[0].is_cuda:
        pytest.skip("a failed assertion ends the GPU's context")
    fused = fusepass.fuse(export(activated, *args))
    for program in fused, fusepass.unfuse(fused):
        with pytest.raises((ValueError, RuntimeError), match="must not go backwards"):
            program.module()(*args)
