"""Data and tensor parallelism on two gloo ranks, held to one unfused process."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.testing import assert_close

import fusepass
from fusepass.testing import Recorder, assert_node_counts, count_nodes
from tests.heads import head_inputs, plain_loss
from tests.helpers import ALWAYS, FUSED, export, mlp
from tests.ranks import group, mesh_of

SHAPE = (4, 6, 16)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with group(2, tmp_path_factory.mktemp("ranks")) as run:
        yield run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        # After a row-wise product, the last activation has to wait for the reduction.
        return self.down(F.gelu(self.up(self.norm(x)))).tanh()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def gradients(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def one_process(model, x, upstream):
    model = copy.deepcopy(model)
    y = model(x)
    y.backward(upstream)
    return y, gradients(model)


def own(x, dim):
    return x if dim is None else x.chunk(2, dim)[dist.get_rank()]


# Each prepares the model, and says along which dimension the ranks share out its input and output.
def ddp(model):
    return nn.parallel.DistributedDataParallel(model), 0


def fsdp(model):
    return fully_shard(model, mesh=mesh_of(2)), 0


def tensor_parallel(model):
    return parallelize_module(model, mesh_of(2), {"up": ColwiseParallel(), "down": RowwiseParallel()}), None


def sequence_parallel(model):
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh_of(2), plan), 1


def train(prepare, backend, options=None):
    model, x, upstream = Block(), torch.randn(SHAPE), torch.randn(SHAPE)
    expected, expected_gradients = one_process(model, x, upstream)
    parallel, dim = prepare(model)
    y = torch.compile(parallel, backend=backend, options=options)(own(x, dim))
    y.backward(own(upstream, dim) * (2 if dim == 0 else 1))  # data parallelism takes the mean over ranks
    assert_close(y, own(expected, dim))
    assert_close(gradients(model), expected_gradients)


def train_recorded(prepare):
    recorder = Recorder()
    train(prepare, recorder)
    return [
        sum(count_nodes(each)[FUSED] for each in graphs) for graphs in (recorder.forward, recorder.backward)
    ]


def train_with_inductor(prepare):
    train(prepare, "fusepass", ALWAYS)
    return [(row["graph"], row["fused"]) for row in fusepass.backend_report() if row["fused"]]


@pytest.mark.parametrize(
    ("prepare", "counts"),
    [(ddp, [2, 1]), (fsdp, [2, 1]), (tensor_parallel, [1, 1]), (sequence_parallel, [1, 1])],
)
def test_gradients_are_those_of_one_unfused_process(ranks, prepare, counts):
    assert ranks(train_recorded, prepare) == [counts] * 2


@pytest.mark.parametrize(
    "prepare",
    [
        sequence_parallel,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (ddp, fsdp, tensor_parallel)),
    ],
)
def test_inductor_compiles_the_rest(ranks, prepare):
    for rows in ranks(train_with_inductor, prepare):
        assert {("forward", "matmul+bias+gelu"), ("backward", "matmul+gelu_grad+bias_grad")} <= set(rows)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(16, 10)
        self.table = nn.Embedding(17_000, 16)  # it fills the smallest bucket

    def forward(self, x, labels):
        logits = self.head(self.block(x) + self.table(labels))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def ddp_in_buckets(model):
    """Dynamo then splits its graph, and hands the backend one segment for each bucket."""
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), 0


def split_classes(model):
    return parallelize_module(model, mesh_of(2), {"head": ColwiseParallel(output_layouts=Replicate())}), None


def train_classifier(prepare, length, label):
    x, labels = torch.randn(2, length, 16), torch.randint(10, (2, length))
    model, recorder = Classifier(), Recorder()
    alone = copy.deepcopy(model)
    alone(x, labels).backward()
    parallel, dim = prepare(model)
    torch.compile(parallel, backend=recorder)(own(x, dim), own(labels, dim)).backward()
    assert_close(gradients(model), gradients(alone))
    return count_nodes(recorder)[label], len(recorder.forward) > 1


@pytest.mark.parametrize(
    ("prepare", "heads", "split"), [(ddp_in_buckets, 1, True), (fsdp, 1, False), (split_classes, 0, False)]
)
@pytest.mark.parametrize(
    ("length", "label"),
    [(6, "matmul+cross_entropy_grad"), (2048, "matmul+bias+cross_entropy+cross_entropy_grad")],
    ids=["repeated", "ahead"],
)
def test_a_head_trains(ranks, prepare, heads, split, length, label):
    assert ranks(train_classifier, prepare, length, label) == [(heads, split)] * 2


def train_sharded_vocabulary(name, route):
    """Returns the count of fused heads, and the most values that one collective moved."""
    model, mesh = SHARDED[name], mesh_of(2)
    x, w, b, y = head_inputs("cpu", classes=301)
    placed = zip((x, w, b), (Replicate(), Shard(0), Shard(0)), strict=True)
    floats = [distribute_tensor(each.detach(), mesh, [at]).requires_grad_() for each, at in placed]
    recorder = Recorder()
    if route == "export":
        program = fusepass.fuse(export(model, x, w, b, y))
        run, context = program.module(), implicit_replication()
    else:
        run, context = torch.compile(model, backend=recorder), loss_parallel()
    with context, torch.profiler.profile(record_shapes=True) as profile:
        loss = run(*floats, y)
        grads = torch.autograd.grad(loss, floats)
    wanted = model(x, w, b, y)
    torch.testing.assert_close(
        [each.full_tensor() for each in (loss, *grads)], [wanted, *torch.autograd.grad(wanted, (x, w, b))]
    )
    moved = [math.prod(event.input_shapes[0]) for event in profile.events() if event.name.startswith("gloo:")]
    return count_nodes(program if route == "export" else recorder.forward)[FUSED], max(moved)


def with_entropy(x, w, b, y):
    log_p = F.linear(x, w, b).flatten(0, 1).log_softmax(-1)
    return F.nll_loss(log_p, y.flatten()) + (log_p.exp() * log_p).sum() / 15


SHARDED = {"plain": plain_loss, "with entropy": with_entropy}


@pytest.mark.parametrize(
    ("name", "route"), [("plain", "export"), ("plain", "compile"), ("with entropy", "export")]
)
def test_a_sharded_vocabulary_moves_only_a_few_numbers_for_each_row(ranks, name, route):
    for heads, moved in ranks(train_sharded_vocabulary, name, route):
        assert heads == 1
        assert moved <= 15 * 16  # the input's gradient


def train_on_ones():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    x = torch.ones(2, 3) * (dist.get_rank() + 1)
    fused = fusepass.fuse(export(model, x)).module()
    assert_node_counts(fused, {FUSED: 1})
    parallel, _ = ddp(fused)
    parallel(x).sum().backward()
    return {name: grad.unique().tolist() for name, grad in gradients(fused).items()}


def test_ddp_reduces_the_gradients_of_a_fused_export(ranks):
    assert ranks(train_on_ones) == [{"0.weight": [3], "0.bias": [2]}] * 2


MEGATRON = {"0.weight": Shard(0), "0.bias": Shard(0), "2.weight": Shard(1)}


def train_export(plan, placement, fuse, backend=None):
    """Exports, then makes the parameters DTensors. Gives the number of collectives in one step."""
    model, x, upstream = nn.Sequential(*mlp(), nn.Tanh()), torch.randn(SHAPE), torch.randn(SHAPE)
    expected, expected_gradients = one_process(model, x, upstream)
    program = export(model, x)
    module = (fusepass.fuse(program) if fuse else program).module()
    assert_node_counts(module, {FUSED: 2 * fuse})

    def shard(prefix, layer, mesh):
        for name, value in layer.named_parameters(recurse=False):
            where = plan.get(f"{prefix}.{name}", Replicate())
            setattr(layer, name, nn.Parameter(distribute_tensor(value, mesh, [where])))

    distribute_module(module, mesh_of(2), shard)
    x, upstream = (distribute_tensor(each, mesh_of(2), [placement]) for each in (x, upstream))
    # Dynamo compiles nothing under a dispatch mode.
    collectives = CommDebugMode()
    with contextlib.nullcontext() if backend else collectives:
        y = (torch.compile(module, backend=backend, fullgraph=True) if backend else module)(x)
        y.backward(upstream)
    assert_close(whole(y), expected)
    assert_close(gradients(module), expected_gradients)
    return collectives.get_total_counts()


@pytest.mark.parametrize(
    ("plan", "placement", "collectives"),
    [(MEGATRON, Replicate(), 1), ({}, Shard(0), 0)],
    ids=["tensor", "data"],
)
def test_a_fused_export_takes_dtensor_parameters(ranks, plan, placement, collectives):
    assert ranks(train_export, plan, placement, True) == [collectives] * 2
    assert min(ranks(train_export, plan, placement, False)) >= collectives


def test_a_fused_export_keeps_a_sequence_sharded(ranks):
    assert ranks(train_export, {}, Shard(1), True) == [0, 0]


def compile_export(plan, placement):
    recorder = Recorder()
    train_export(plan, placement, True, recorder)
    return count_nodes(recorder.forward[0])[FUSED]


def test_a_fused_export_compiles_with_dtensor_parameters(ranks):
    assert ranks(compile_export, MEGATRON, Replicate()) == [1, 1]
    assert ranks(compile_export, {}, Shard(1)) == [2, 2]
