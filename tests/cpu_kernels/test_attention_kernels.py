"""The attention kernels against PyTorch's attention in float64, on each instruction set."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fusepass.ops.attention import as_pytorch
from fusepass.runtime import attention
from fusepass.runtime.attention import Call
from fusepass.runtime.problem import Layout
from fusepass.runtime.target import target_for
from tests.triton_kernels.cases import BF16, F16, F32


def run(call):
    results = [each.empty(call.q.device).fill_(math.nan) for each in call.results()]
    kernel = target_for(call.q.device).attention(call.map(Layout.of), list(map(Layout.of, results)))
    kernel.run([*call.tensors, *results])
    return results


def tensors(dtype, queries, keys, depth=24, width=None, heads=4, key_heads=2):
    """The values are biased, so a weight that is lost or counted twice shows."""
    q, k = torch.randn(2, queries, heads, depth), torch.randn(2, keys, key_heads, depth)
    v = torch.randn(2, keys, key_heads, width or depth) + 1
    return [x.to(dtype).transpose(1, 2) for x in (q, k, v)]


def call_of(q, k, v, mask=None, is_causal=False):
    form = as_pytorch(q.shape[-1], None if mask is None else mask.dtype, is_causal, None)
    return Call(form, q, k, [] if mask is None else [mask], v)


def assert_near(found, wanted, dtype):
    room = 2 * torch.finfo(dtype).eps if dtype != F32 else 1e-5
    assert (found - wanted).abs().max() <= room * max(wanted.abs().max(), 1)


def check(q, k, v, mask=None, is_causal=False):
    call, grad = call_of(q, k, v, mask, is_causal), torch.randn(*q.shape[:-1], v.shape[-1]).to(q.dtype)
    output, total = run(call)
    group = q.shape[1] // k.shape[1]
    wide = [x.double().repeat_interleave(n, 1).requires_grad_() for x, n in [(q, 1), (k, group), (v, group)]]
    is_float = mask is not None and mask.is_floating_point()
    wanted = F.scaled_dot_product_attention(*wide, mask.double() if is_float else mask, is_causal=is_causal)
    assert_near(output, wanted, q.dtype)
    gradients = run(call._replace(saved=(output, total, grad)))
    for found, exact in zip(gradients, torch.autograd.grad(wanted, wide, grad.double()), strict=True):
        assert_near(found / 4, exact / 4, q.dtype)  # they come from an output that was rounded


def check_sizes(dtype):
    for n in [*range(1, 35), 127, 128, 129, 191, 192, 193, 255, 256, 257, 600]:
        check(*tensors(dtype, n, 37), is_causal=n % 2 == 1)
        check(*tensors(dtype, 37, n), is_causal=n % 2 == 1)
    for depth in [*range(1, 35), 64, 65, 400, 801]:
        check(*tensors(dtype, 19, 35, depth, 17))
        check(*tensors(dtype, 19, 35, 17, depth))
    check(*tensors(dtype, 600, 600, heads=3, key_heads=1), is_causal=True)


def masks(queries, keys):
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    padding = (columns < torch.tensor([keys - 1, 33]).view(2, 1, 1, 1)) & (columns >= 32)
    window = (rows - columns).abs() < 40
    scattered = torch.rand(2, 4, queries, keys) < 0.5
    return padding, window, scattered, scattered.mT.contiguous().mT, rows % 3 > 0, columns == keys - 1


def check_masks(dtype):
    for mask in masks(150, 300):
        additive = torch.randn(mask.shape).masked_fill(~mask, -math.inf).to(dtype)
        for each in mask, additive:
            check(*tensors(dtype, 150, 300), each.expand(2, 4, 150, 300))


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_every_size_up_to_two_tiles_and_around_the_blocks(dtype, machine):
    check_sizes(dtype)


def test_masks(machine):
    check_masks(F32)


@pytest.mark.parametrize("order", [1, -1])
def test_scores_that_rise_or_fall_through_every_block(order):
    q, k, v = tensors(F32, 20, 1000)
    check(q.abs().round(), torch.linspace(-8, 8, 1000).mul(order).round()[:, None].expand(k.shape), v)


def test_any_strides():
    for at, layout in itertools.product(
        range(3), [lambda x: x.mT.contiguous().mT, lambda x: x.repeat_interleave(2, -1)[..., ::2]]
    ):
        given = tensors(F32, 50, 70)
        given[at] = layout(given[at])
        check(*given)


def test_nan_and_infinity_stay_in_their_own_rows():
    q, k, v = tensors(F32, 40, 300, key_heads=4)
    mask = torch.zeros(40, 300)
    q[0, 0, 3, 5], mask[7, 290], mask[9, 0], mask[11] = math.nan, math.inf, math.nan, -math.inf
    wanted = (q @ k.mT / 24**0.5 + mask).softmax(-1) @ v
    call = call_of(q, k, v, mask)
    found, _ = run(call._replace(form=call.form._replace(empty_is_zero=False)))
    torch.testing.assert_close(found, wanted, equal_nan=True)
    assert not run(call)[0][:, :, 11].any()


def test_a_block_that_is_wholly_masked_is_never_read():
    q, k, v = tensors(F32, 1, 1024)
    wanted = F.scaled_dot_product_attention(q, k[:, :, :64], v[:, :, :64], enable_gqa=True)
    k[:, :, 64:], v[:, :, 64:] = math.nan, math.nan
    torch.testing.assert_close(run(call_of(q, k, v, torch.arange(1024) < 64))[0], wanted)


def test_32000_keys_and_queries():
    q, k, v = (x[:1] for x in tensors(F32, 32_000, 32_000, 8, heads=1, key_heads=1))
    output, _ = run(call_of(q, k, v, is_causal=True))
    for row in 0, 255, 256, 31_999:
        seen = (x[:, :, : row + 1].double() for x in (k, v))
        assert_near(
            output[:, :, row : row + 1],
            F.scaled_dot_product_attention(q[:, :, row : row + 1].double(), *seen),
            F32,
        )


def test_dropout_and_the_same_bits_on_any_number_of_threads():
    q, k, v = tensors(F32, 200, 300)
    call = call_of(q, k, v)
    call = call._replace(form=call.form._replace(dropout=0.3), seed=torch.tensor(12345))
    backward = call._replace(saved=(*run(call), torch.randn(q.shape)))
    for each in call, backward:
        first = run(each)
        for found, wanted in zip(first, attention.in_aten(each), strict=True):
            assert_near(found, wanted, F32)
        for threads in 1, 2, 7:
            torch.set_num_threads(threads)
            assert all(map(torch.equal, run(each), first))
