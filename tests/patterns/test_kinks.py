"""Every step and spelling at its ties, bounds, zeros, infinities and NaN, against the installed autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes
from tests.helpers import FUSED, export
from tests.patterns.test_patterns import SPELLINGS

INF, NAN = math.inf, math.nan
POINTS = [0, 1e-10, 0.3, 0.5, 0.7, 1, 1.5, 2, 2.984375, 3, 6, 20, 30, 100, INF]
POINTS = [*POINTS, *(-point for point in POINTS), NAN]
UPSTREAM = [1.5, 0, INF, NAN]
# A wrong side of a kink is off by far more than these.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

FUNCTIONS = {
    **{name: function for name, (_, function) in SPELLINGS.items()},
    "clamp": lambda x: x.clamp(-1, 3),
    "clamp between 16-bit values": lambda x: x.clamp(-0.3, 0.7),
    "clamp from below": lambda x: x.clamp(min=0),
    "clamp in place": lambda x: x.clamp_(max=1),
    "clamp to a point": lambda x: x.clamp(1, 1),
    "clamp with crossed bounds": lambda x: x.clamp(1, -1),
    "clamp to infinity": lambda x: x.clamp(-INF, INF),
    "clamp_min": lambda x: x.clamp_min(-0.5),
    "clamp_max": lambda x: x.clamp_max(0.5),
    "squared clamp": lambda x: x.clamp(min=0) ** 2,
    "clamped swish": lambda x: F.silu(x.clamp(max=2)) * (x.clamp(-0.3, 0.7) + 1),
    "hardtanh": F.hardtanh,
    "hardtanh between 16-bit values": lambda x: F.hardtanh(x, -0.7, 0.7),
    "relu6": F.relu6,
    "hardsigmoid": F.hardsigmoid,
    "hardsigmoid by hand": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish by clamp": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "hardswish by relu6": lambda x: x * F.relu6(x + 3) / 6,
    "hardswish by where": lambda x: x * torch.where((y := torch.where(x + 3 < 0, 0, x + 3)) > 6, 6, y) / 6,
    "threshold at 1": lambda x: F.threshold(x, 1, 5),
    "threshold between 16-bit values": lambda x: F.threshold(x, 0.3, 5),
    "relu by where": lambda x: torch.where(x <= 0, 0, x),
    "not quite relu": lambda x: torch.where(x > 0, x, 0),
    "leaky relu by where": lambda x: torch.where(x > 0, x, x * 0.2),
    "not quite leaky relu": lambda x: torch.where(x >= 0, x, x * 0.2),
    "compared in fp32": lambda x: torch.where((x * 1.001).float() > 1, x, 5),
    "masked_fill": lambda x: x.masked_fill(x == 1, -INF),
    "abs": torch.abs,
    "minimum": lambda x: torch.minimum(x, 1 - x),
    "maximum": lambda x: torch.maximum(x, torch.zeros_like(x)),
    "elu": lambda x: F.elu(x, 2.0),
    "celu": lambda x: F.celu(x, 0.5),
    "selu": F.selu,
    "softplus": F.softplus,
    "softplus with a low threshold": lambda x: F.softplus(x, 2, 1),
    "mish by softplus": lambda x: x * torch.tanh(F.softplus(x)),
    **{f"pow {n}": lambda x, n=n: x**n for n in (1, 2, 3, 4, 0.5, -0.5, -1, -2)},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "erf", "neg")},
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt", "reciprocal")},
    "quotient": lambda x: (x + 1) / (x - 1),
}
# A compiled backward is read as it is written, except where a gradient is recognised as one of these.
RECOGNISED = [
    "relu",
    "squared relu",
    "leaky relu",
    "hardswish",
    "hardswish by clamp",
    "squared clamp",
    "clamp",
]


class Decomposed(TorchDispatchMode):
    """At NaN, some of ATen's CPU gradients differ from its own decompositions, and between releases."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_gradient = func.name().endswith("_backward")
        return (decomposition_table.get(func, func) if is_gradient else func)(*args, **(kwargs or {}))


def each_of(names):
    """Each product is zero, so that each function sees its tile's values, and its gradient is that tile's."""
    return lambda zeros, weight, *tiles: [
        FUNCTIONS[name](torch.addmm(tile, zeros, weight)) for name, tile in zip(names, tiles, strict=True)
    ]


def arguments(names, dtype, device):
    """A row for each upstream gradient, and a column for each point."""
    tile = torch.tensor([POINTS] * len(UPSTREAM)).to(device, dtype)
    operands = tile.new_zeros(len(UPSTREAM), 2), tile.new_zeros(2, len(POINTS))
    return *operands, *(tile.clone() for _ in names)


def results(program, args):
    """For each function: a row of its values, then one of its gradients for each upstream gradient."""
    tiles = [tile.detach().requires_grad_() for tile in args[2:]]
    outputs = program(*args[:2], *tiles)
    upstream = [torch.tensor(UPSTREAM).to(y)[:, None].expand_as(y).contiguous() for y in outputs]
    grads = torch.autograd.grad(outputs, tiles, upstream)
    return torch.stack([torch.cat([y[:1].detach(), g]).double() for y, g in zip(outputs, grads, strict=True)])


def assert_same_kinks(names, fused, unfused, args):
    tolerance, points = TOLERANCES[args[0].dtype], args[2][0]
    got, eager = results(fused, args), results(unfused, args)
    exact = results(each_of(names), [x.double() for x in args])
    with Decomposed():
        decomposed = results(each_of(names), args)
    finite_upstream = torch.tensor([0, *UPSTREAM], device=got.device).isfinite()[:, None]

    def equals(other):
        return got.isclose(other, tolerance, tolerance, equal_nan=True)

    agrees = equals(eager) | (points.isnan() & equals(decomposed))
    agrees |= (~eager.isfinite() | points.isinf()) & equals(exact)  # as where an intermediate overflowed
    agrees |= ~eager.isfinite() & ~got.isfinite() & (~finite_upstream | points.isinf())
    # Where eager multiplies 0 by infinity, the limit will do.
    agrees |= eager.isnan() & ~finite_upstream & (got == 0) & (eager[:, 1:2] == 0)
    agrees |= eager.isnan() & points.isinf() & equals(exact.roll(1, -1))
    agrees |= exact[:, :1].isnan() & got.isnan()  # outside the domain
    wrong = [
        f"{names[f]} at {POINTS[x]}, {['value', *UPSTREAM][row]}: {got[f, row, x]} for {eager[f, row, x]}"
        for f, row, x in (~agrees).nonzero().tolist()
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("decomposed", "dtype"), [(False, torch.float32), (False, torch.bfloat16), (True, torch.float16)], ids=str
)
def test_kinks_of_an_exported_program(decomposed, dtype, device):
    names = list(FUNCTIONS)
    args = arguments(names, dtype, device)
    program = export(each_of(names), *args)
    program = program.run_decompositions() if decomposed else program
    fused = fusepass.fuse(program)
    assert_node_counts(fused, {FUSED: len(names)})
    assert_same_kinks(names, fused.module(), program.module(), args)
    if dtype == torch.float32:
        assert_same_kinks(names, fusepass.unfuse(fused).module(), program.module(), args)


def test_kinks_in_a_compiled_backward(device):
    def program(zeros, weight, *tiles):
        # A 1 x 1 product after each function gives its gradient a product to join.
        outputs = each_of(RECOGNISED)(zeros, weight, *(tile.reshape(-1, 1) for tile in tiles))
        return [torch.mm(y, weight[:1] + 1).view_as(tiles[0]) for y in outputs]

    args = arguments(RECOGNISED, torch.float32, device)
    operands = args[0].new_zeros(args[2].numel(), 2), args[0].new_zeros(2, 1)
    recorder = Recorder()
    compiled = torch.compile(program, backend=recorder)
    fused, unfused = (lambda a, b, *xs, f=f: f(*operands, *xs) for f in (compiled, program))
    assert_same_kinks(RECOGNISED, fused, unfused, args)
    assert_node_counts(recorder.forward, {FUSED: len(RECOGNISED)})
    assert_node_counts(recorder.backward, {FUSED: len(RECOGNISED)})


def test_a_clamped_swiglu_on_whole_numbers(device):
    def model(x, gate, up):
        return F.silu((x @ gate).clamp(max=7)) * ((x @ up).clamp(-7, 7) + 1)

    shapes = (32, 8), (8, 16), (8, 16)
    args = [torch.randint(-2, 3, shape, device=device).float().requires_grad_() for shape in shapes]
    fused = fusepass.fuse(export(model, *args))
    assert_node_counts(fused, {"fusepass.gated_epilogue": 1})
    torch.testing.assert_close(*(torch.autograd.grad(f(*args).sum(), args) for f in (fused.module(), model)))


@pytest.mark.parametrize("name", ["clamp", "hardswish by clamp", "hardsigmoid"])
def test_kinks_under_torch_func(name):
    def model(x, w):
        return FUNCTIONS[name](x @ w)

    x, w = torch.tensor([[-3.0], [-1], [3]]), torch.ones(1, 2)
    fused = fusepass.fuse(export(model, x, w))
    assert_node_counts(fused, {FUSED: 1})
    torch.testing.assert_close(*(torch.func.jacrev(f)(x, w) for f in (fused.module(), model)))


def test_a_users_activation_is_not_taken_for_one_with_another_kink(device):
    patterns = [
        fusepass.activation(lambda x: x.relu() + x.clamp(max=1), name="mine"),
        *fusepass.DEFAULT_PATTERNS,
    ]

    def model(x, w):
        h = x @ w
        return torch.maximum(h, torch.zeros_like(h)) + torch.where(h > 1, 1, h)

    x, w = torch.tensor([[0.0], [1]], device=device, requires_grad=True), torch.ones(1, 2, device=device)
    fused = fusepass.fuse(export(model, x, w), patterns)
    assert_node_counts(fused, {FUSED: 1, "matmul+mine": 0})
    torch.testing.assert_close(*(torch.autograd.grad(f(x, w).sum(), x) for f in (fused.module(), model)))


def test_a_relu_whose_result_underflows_is_shut_also_where_the_backward_computes_it_again(each_target):
    def model(x, w):
        gate = F.relu(F.silu(x @ w) * -(2.0**-20))
        return torch.sigmoid(gate * 1024) * 1024

    x, w = (torch.tensor([[each]], device=each_target).half().requires_grad_() for each in (-6, 1))
    fused = fusepass.fuse(export(model, x, w))
    assert_node_counts(fused, {"matmul+silu+mul+relu+mul+sigmoid+mul": 1})
    assert [torch.autograd.grad(run(x, w), w)[0].item() for run in (fused.module(), model)] == [0, 0]


def log_of_size(x):
    return x.abs().log()


STEEP = {
    "beside its mask": lambda z, more: (F.softplus(z), z > 20),
    "after a cast": lambda z, more: (F.softplus(half := z.float().half()), half > 20),
    "after an adapter": lambda z, more: (F.softplus(z + more()),),
    "a user's": lambda z, more: (log_of_size(z),),
}


@pytest.mark.parametrize("route", ["export", "compile"])
@pytest.mark.parametrize("name", STEEP)
def test_what_the_forward_stores_does_not_overflow_fp16(name, route, in_aten):
    def model(x, w, zero):
        y, *others = STEEP[name](x @ w, lambda: x @ zero)
        return y @ w, *others

    x = torch.tensor([[2e-6], [3], [11.5], [15], [19.5], [30]]).half().requires_grad_()
    args = x, x.new_ones(1, 1), x.new_zeros(1, 1)
    patterns = [fusepass.activation(log_of_size), *fusepass.DEFAULT_PATTERNS]
    if route == "export":
        fused = fusepass.fuse(export(model, *args), patterns)
        run = fused.module()
    else:
        run = torch.compile(model, backend=(fused := Recorder(patterns)))
    got, wanted = (torch.autograd.grad(f(*args)[0], x, torch.full_like(x, 2**-7))[0] for f in (run, model))
    assert count_nodes(fused)[FUSED] >= 1 and wanted.isfinite().all()
    torch.testing.assert_close(got, wanted, atol=0, rtol=3e-3)
