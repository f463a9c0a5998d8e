"""Under the backend a result takes the memory of a tile that nothing reads again, and of no other."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusepass.ops.gemm import DIRECT
from tests.helpers import ALWAYS, mlp, overwrites, randn

ADD = "v1; s0: tile; t0 = add(acc, s0); store t0"
GEMM = torch.ops.fusepass.gemm_epilogue.default


def step(function, args, **options):
    torch.manual_seed(0)
    outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [x for x in args if x.requires_grad]
    if not leaves:
        return outputs
    return outputs + torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves, **options)


def overwritten(function, args, options=ALWAYS, dynamic=False):
    """What `overwrites` collects in a step whose results are eager's, and which leaves its inputs alone."""
    before = [x.detach().clone() for x in args]
    compiled = torch.compile(function, backend="fusepass", options=options, dynamic=dynamic, fullgraph=True)
    step(compiled, args)  # in a first call, an op with no spent tile goes through the dispatcher
    with overwrites() as counts:
        found = step(compiled, args)
    assert all(map(torch.equal, args, before))
    torch.testing.assert_close(found, step(function, args))
    return counts


def matrices(device, grad=False):
    x, w, v = randn((16, 16), (16, 16), (16, 16), device=device, grad=False)
    return [each.requires_grad_(grad) for each in (x, w / 4, v / 4)]


def added(x, w, tile):
    return GEMM(x, w, [tile], ADD)


def read_again(x, w, v):
    tile = x @ v
    return added(x, w, tile) @ tile


def returned(x, w, v):
    tile = x @ v
    return added(x, w, tile), tile


def view_returned(x, w, v):
    tile = x @ v
    return added(x, w, tile), tile.T[1:]


def also_an_operand(x, w, v):
    tile = x @ v
    return added(x, tile.T, tile)


def itself_an_operand(x, w, v):
    tile = x @ v
    return added(tile, w, tile)


def also_another_side(x, w, v):
    tile = x @ v
    return GEMM(x, w, [tile, tile[0]], "v1; s0: tile; s1: row; t0 = add(acc, s0); t1 = mul(t0, s1); store t1")


def part_of_a_buffer(x, w, v):
    return added(x, w, (torch.cat([x, w]) @ v)[16:])


def joined_afterwards(x, w, v):
    tile = x @ v
    return torch.cat([tile, added(x, w, tile)])


def written_afterwards(x, w, v):
    tile = x @ v
    y = added(x, w, tile)
    return y, tile.index_put_((y.argmax(0)[:1],), y[:1])


def read_as_complex(x, w, v):
    tile = x @ v
    pairs = torch.view_as_complex(tile.view(16, 8, 2))
    return torch.view_as_real(pairs * torch.view_as_complex(added(x, w, tile).view(16, 8, 2)))


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize(
    "function",
    [
        added,
        read_again,
        returned,
        view_returned,
        also_an_operand,
        itself_an_operand,
        also_another_side,
        part_of_a_buffer,
        joined_afterwards,
        written_afterwards,
        read_as_complex,
    ],
)
def test_a_tile_that_something_else_needs_is_kept(function, device):
    assert overwritten(function, matrices(device)) == [0]


def test_an_input_that_a_cond_passes_through_is_kept(device):
    def function(x, w, v):
        return added(v, w, torch.cond(x.sum() < torch.inf, lambda x: x * 1, torch.sin, (x,)))

    # Torch 2.11 copies x, and the copy may be overwritten. Torch 2.14 returns x itself.
    assert len(overwritten(function, matrices(device))) == 1


@torch.library.custom_op("fusepass_test::table", mutates_args=())
def table(like: torch.Tensor, how: str) -> torch.Tensor:
    return cached_table(how, like.shape, like.device)()


table.register_fake(lambda like, how: torch.empty_like(like))


@functools.cache
def cached_table(how, shape, device):
    return HOLDERS[how](torch.ones(shape, device=device))


def by_storage(x):
    empty, layout = x.new_empty(0), (x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return lambda: empty.clone().set_(*layout)


# Each holds a tensor's memory, and returns a function that gives a tensor in that memory.
HOLDERS = {
    "tensor": lambda x: lambda: x,
    "storage": by_storage,
    "dlpack": lambda x: functools.partial(torch.from_dlpack, x.detach()),
}


@pytest.mark.parametrize("how", HOLDERS)
def test_a_tile_that_an_op_has_cached_is_kept(how, device):
    assert overwritten(lambda x, w, v: added(x, w, table(v, how)), matrices(device)) == [0]


@pytest.mark.parametrize("how", HOLDERS)
def test_a_saved_tensor_that_a_hook_holds_is_kept(how, device):
    model, (x,), held = mlp(device=device), randn((13, 16), device=device), []

    def hold(saved):
        held.append((HOLDERS[how](saved), saved.clone()))
        return held[-1][0]

    compiled = torch.compile(model, backend="fusepass", options=ALWAYS)
    step(compiled, [x])
    with torch.autograd.graph.saved_tensors_hooks(hold, lambda fetch: fetch()), overwrites() as counts:
        y = compiled(x)
        y.backward(torch.ones_like(y))
    assert counts == [0, 0]
    assert held and all(torch.equal(fetch(), before) for fetch, before in held)


def chained(x, w, v):
    y = added(x, w, x @ v)
    later = x @ w  # as large as the tile, whose memory Inductor would give it
    return added(y, w, added(later, v, y @ later)) @ y


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_tile_that_is_read_last_is_overwritten(dynamic, device):
    assert overwritten(chained, matrices(device), dynamic=dynamic) == [1, 1, 1]


def test_a_first_call_overwrites_too(device):
    args = matrices(device)
    with overwrites() as counts:
        found = torch.compile(chained, backend="fusepass", options=ALWAYS)(*args)
    assert counts == [1, 1, 1]
    torch.testing.assert_close(found, chained(*args))


def test_a_users_mode_sees_each_op(device):
    args, compiled = matrices(device), torch.compile(chained, backend="fusepass", options=ALWAYS)
    with Noting() as mode:
        found = compiled(*args)
    assert mode.ops.count(GEMM) == 3
    torch.testing.assert_close(found, chained(*args))


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


FX_WRAPPER = {"fx_wrapper": True, "size_asserts": False, "alignment_asserts": False}  # it takes no asserts


@pytest.mark.parametrize(
    "setting", [{"inplace_buffers": False}, {"memory_planning": True}, FX_WRAPPER], ids=str
)
def test_inductors_settings_turn_it_off(setting, device):
    assert overwritten(chained, matrices(device), ALWAYS | setting) == [0, 0, 0]


def test_a_graph_with_streams_keeps_its_tiles(device):
    def on_streams(graph):
        graph.output_node().meta["custom"] = {"stream": None}

    options = ALWAYS | {"post_grad_custom_pre_pass": on_streams}
    assert overwritten(chained, matrices(device), options) == [0, 0, 0]


def test_a_gradient_takes_the_place_of_the_saved_slope(device):
    assert overwritten(mlp(device=device), matrices(device, grad=True)[:1]) == [0, 1]


def test_a_gated_backward_overwrites_both_slopes(device):
    def gated(x, w, v):
        return (F.silu(x @ w) * (x @ v)) @ w

    assert max(overwritten(gated, matrices(device, grad=True))) == 2


def test_a_checkpoint_overwrites_what_it_recomputed(device):
    model = mlp(device=device)
    counts = overwritten(lambda x: checkpoint(model, x, use_reentrant=False), matrices(device, grad=True)[:1])
    assert counts[-1] == 1


def test_a_retained_graph_keeps_its_saved_tensors(device):
    # Torch refuses retain_graph if its cache has this graph from a step without it, so the size is its own.
    model, (x,) = mlp(device=device), randn((11, 16), device=device)
    loss = torch.compile(model, backend="fusepass", options=ALWAYS)(x).sin().sum()
    with overwrites() as counts:
        found = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
    assert counts == [0, 0]
    torch.testing.assert_close(found, [step(model, [x])[1:]] * 2)


def test_a_saved_result_that_the_caller_has_is_kept(device):
    def function(x, w, v):
        hidden = torch.tanh(x @ w)
        return hidden @ v.detach(), hidden

    assert overwritten(function, matrices(device, grad=True)[:2] + matrices(device)[2:]) == [0, 0]


@pytest.mark.parametrize(
    "region",
    [lambda t, u, v: (t * u) @ v, lambda t, u, v: (torch.sin(u) @ v) * t],
    ids=["by a fused op", "by Inductor"],
)
def test_a_nested_backward_keeps_its_inputs(region, device):
    """Plain Inductor gives wrong gradients for both."""
    nested = torch.compiler.nested_compile_region(region)

    def function(x, w, v):
        t, u = torch.tanh(x @ w), torch.tanh(x @ v)
        return nested(t, u, v) * nested(u, t, v)

    assert len(overwritten(function, matrices(device, grad=True))) >= 6


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "with another view"])
@pytest.mark.parametrize("viewed", [False, True], ids=["itself", "viewed"])
def test_a_buffer_is_overwritten_only_if_no_other_tensor_shares_it(viewed, shared, device):
    x, w, buffer = matrices(device)
    wanted, others = x @ w + buffer, [buffer.T] if shared else []
    with torch.no_grad(), overwrites() as counts:
        found = getattr(GEMM, DIRECT)(x, w, [buffer[:] if viewed else buffer], ADD, spent={0: buffer})
    assert counts == [int(not others)]
    torch.testing.assert_close(found, wanted)


def test_a_tile_that_another_process_may_read_is_kept(device):
    if device != "cpu":
        pytest.skip("torch does not tell whether a card's memory was sent to another process")
    x, w, tile = matrices(device)
    before = tile.share_memory_().clone()
    with torch.no_grad(), overwrites() as counts:
        found = getattr(GEMM, DIRECT)(x, w, [tile], ADD, spent={0: tile})
    assert counts == [0]
    torch.testing.assert_close((found, tile), (x @ w + before, before))
