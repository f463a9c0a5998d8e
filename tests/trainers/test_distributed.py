"""A prepared model under DDP and FSDP2, on two ranks with a row each."""

import os

import pytest
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fusepass
from fusepass.targets import cpu
from fusepass.testing import Recorder
from tests.ranks import group, mesh_of
from tests.trainers.models import assert_no_logits, batch, gradients, llama

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with group(2, tmp_path_factory.mktemp("ranks")) as run:
        run(use_aten)
        yield run


def use_aten():
    """Triton's interpreter is slow on a layer that is wide enough to fill a bucket."""
    os.environ.pop("TRITON_INTERPRET", None)
    cpu.this_machine = lambda: None


def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=1)  # Dynamo splits its graph by buckets


def fsdp(model):
    """The layer's hooks break the graph inside a loop."""
    fully_shard(model.model.layers[0], mesh=mesh_of(2))
    return fully_shard(model, mesh=mesh_of(2))


def train(parallel):
    settings = {
        "tie_word_embeddings": True,
        "use_cache": False,
        "intermediate_size": 8192,
        "initializer_range": 0.02,
    }
    recorder, plain = Recorder(), llama(**settings)
    model = fusepass.prepare(llama(**settings), backend=recorder)
    wrapped, rank = parallel(model), mesh_of(2).get_local_rank()
    for _ in range(2):
        inputs = batch()
        plain(**inputs, num_items_in_batch=2).loss.backward()
        output = wrapped(**{name: x[rank : rank + 1] for name, x in inputs.items()}, num_items_in_batch=1)
        assert output.logits is None
        output.loss.backward()
    whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in gradients(model).items()}
    assert_close(whole, gradients(plain))
    assert_no_logits(recorder)
    assert any("silu" in (row["fused"] or "") for row in recorder.report)
    assert len(recorder.forward) > 1


@pytest.mark.parametrize("parallel", [ddp, fsdp])
def test_two_ranks_train_as_one_process(ranks, parallel):
    ranks(train, parallel)
