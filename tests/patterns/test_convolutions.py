"""The 1 x 1 convolutions that are the MLPs of channels-last vision models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fusepass
from fusepass.testing import assert_node_counts, verify
from tests.helpers import ALWAYS, ROUTES, check, export, reasons


def images(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(device, dtype, memory_format=torch.channels_last).requires_grad_()


def block(*middle):
    return nn.Sequential(nn.Conv2d(6, 20, 1), *middle, nn.Conv2d(20, 6, 1)).to(
        memory_format=torch.channels_last
    )


@pytest.mark.parametrize("route", ROUTES)
def test_an_mlp_fuses_in_both_directions(route, device):
    if route != "compile":
        device = "cpu"  # export turns cuDNN off, and so records no result on a GPU as channels-last
    model, x = block(nn.GELU()).to(device), images(2, 6, 3, 5, device=device)
    check(route, model, (x,), {"matmul+bias+gelu": 1, "gelu": 0}, {"matmul+gelu_grad": 1, "gelu_grad": 0})


@pytest.mark.parametrize("shape", [(1, 6, 1, 1), (3, 6, 1, 20), (1, 6, 20, 1), (2, 6, 20, 20)], ids=str)
def test_side_inputs_line_up_with_the_channels(shape, in_cpp):
    def function(x, w, scale, gate, mask, residual):
        return (F.conv2d(x, w) * scale * gate * mask + residual).relu()

    n, _, h, w = shape
    sides = torch.randn(20, 1, 1), images(n, 20, 1, 1), images(n, 1, h, w), images(n, 20, h, w)
    check(
        "export",
        function,
        (images(*shape), images(20, 6, 1, 1), *sides),
        {"matmul+mul+residual+relu": 1, "relu": 0} if n * h * w > 1 else {"relu": 0},
    )


def test_a_vector_that_runs_along_the_width_is_not_taken_for_a_bias(in_cpp):
    def function(x, w, b):
        return (F.conv2d(x, w, b).relu() + b).contiguous(memory_format=torch.channels_last)

    check(
        "export",
        function,
        (images(1, 6, 1, 20), images(20, 6, 1, 1), torch.randn(20)),
        {"matmul+bias+relu": 1},
    )


def test_a_batch_norm_in_evaluation_joins_under_a_compiler(in_cpp):
    model = block(nn.BatchNorm2d(20), nn.ReLU()).eval()
    for each in *model[1].parameters(), model[1].running_mean, model[1].running_var:
        nn.init.uniform_(each, 0.5, 2)
    assert_node_counts(verify(model, (images(2, 6, 3, 5),)).forward, {"relu": 0, "aten.convolution": 1})


def test_results_keep_their_layout_with_dynamic_sizes(in_cpp):
    model, x = block(nn.SiLU())[:2], images(2, 6, 3, 5)
    fused = fusepass.fuse(export(model, x, dynamic_shapes=(dict.fromkeys((0, 2, 3), Dim.DYNAMIC),)))
    assert_node_counts(fused, {"matmul+bias+silu": 1})
    other = images(3, 6, 7, 4)
    for module in fused.module(), torch.compile(model, backend="fusepass", options=ALWAYS, dynamic=True):
        torch.testing.assert_close(module(other), model(other), check_stride=True)


def test_other_convolutions_are_left_alone():
    assert reasons(nn.Sequential(nn.Conv2d(6, 20, 1), nn.ReLU()), torch.randn(2, 6, 3, 5)) == [
        "the convolution is not channels-last; use memory_format=torch.channels_last"
    ]
    for options in {"stride": 2}, {"padding": 1}, {"groups": 2}:
        assert reasons(nn.Sequential(nn.Conv2d(6, 20, 1, **options), nn.ReLU()), images(2, 6, 3, 5)) == []


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("linear_is_gate", [True, False])
def test_a_linear_and_a_convolution_of_one_tensor_are_no_pair(linear_is_gate, route, in_cpp):
    def mixer(x, along_width, along_channels):
        pair = F.linear(x, along_width), F.conv2d(x, along_channels)
        gate, value = pair if linear_is_gate else pair[::-1]
        return F.silu(gate) * value

    args = images(2, 8, 3, 8), torch.randn(8, 8), images(8, 8, 1, 1)
    check(route, mixer, args, {"fusepass.gated_epilogue": 0})


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("channels", "height"), [(1, 6), (5, 1)], ids=["one channel", "one pixel"])
def test_a_later_convolution_keeps_its_layout(channels, height, layout, in_cpp):
    def net(x, w, v):
        return F.conv2d(F.conv2d(x, w).sigmoid(), v, padding=2)

    x = torch.randn(2, 5, height, height).clone(memory_format=layout)
    args = x, torch.randn(channels, 5, 1, 1), torch.randn(4, channels, 3, 3)
    fused = fusepass.fuse(export(net, *args))
    assert_node_counts(fused, {"matmul+sigmoid": 1})
    torch.testing.assert_close(fused.module()(*args), net(*args), check_stride=True)


def test_verify_follows_a_convolutions_relu_at_zero(in_cpp):
    x, w = (each.detach().round().requires_grad_() for each in (images(2, 3, 4, 5), images(6, 3, 1, 1)))
    check("export", lambda x, w: F.conv2d(x, w).relu(), (x.bfloat16(), w.bfloat16()), {"matmul+relu": 1})


def test_a_gate_after_a_convolution_is_left_with_its_own_reason():
    (reason,) = reasons(lambda x, w: F.glu(F.conv2d(x, w), 1), images(2, 6, 3, 5), images(20, 6, 1, 1))
    assert reason.startswith("a gate fuses only with a Linear")
