"""A head leaves a row out only where no value and no gradient depends on it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusepass.frontends.compile.heads import choice
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.runtime.loss import row_chunks, unread_rows
from fusepass.testing import Recorder
from tests.heads import assert_same_step, head_inputs

ROWS = 64
KEEP = torch.arange(ROWS) % 4 == 0


@pytest.fixture(autouse=True)
def small_tiles(in_cpp, monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_ROWS", 32)
    monkeypatch.setattr(row_chunks, "TILE_ROWS", 4)


def run(tail, weights=None, steps=lambda z: z, spoil=lambda *_: None):
    """Compares a step with eager's. Gives the option `only_counted`, and whether any row was left out."""

    def model(x, w, b, y, weights):
        z = steps(F.linear(x, w, b))
        return tail(F.cross_entropy(z, y, reduction="none"), weights, z)

    args, recorder = head_inputs("cpu", rows=(ROWS,)), Recorder()
    with torch.no_grad():
        spoil(*args)
    with mock.patch.object(
        unread_rows.Rows, "spread", autospec=True, side_effect=unread_rows.Rows.spread
    ) as spread:
        args = *args, KEEP.float() if weights is None else weights
        assert_same_step(torch.compile(model, backend=recorder), model, args, equal_nan=True)
    (node,) = recorder.forward[0].graph.find_nodes(op="call_function", target=WITH_GRADS)
    return node.kwargs.get("only_counted", False), spread.called


def masked(losses, weights, z):
    return (losses * weights).sum()


@pytest.mark.parametrize(
    "tail", [masked, lambda losses, weights, z: losses.where(weights > 0, 0).mean()], ids=["times 0", "where"]
)
def test_rows_that_nothing_reads_are_never_computed(tail):
    assert run(tail) == (True, True)


READERS = {
    "detached": lambda losses, weights, z: losses.where(weights > 0, losses.detach()).mean(),
    "detached mean": lambda losses, weights, z: (losses * weights + losses.detach().mean()).sum(),
    "compared": lambda losses, weights, z: (losses * weights + (losses > 4)).sum(),
    "integer": lambda losses, weights, z: (losses * weights + losses.long()).sum(),
    "maximum": lambda losses, weights, z: (losses * weights + z.detach().amax(-1)).sum(),
}


@pytest.mark.parametrize("name", READERS)
def test_a_value_without_a_gradient_still_reads_its_row(name):
    assert run(READERS[name]) == (False, True)


@pytest.mark.parametrize(
    "weights", [KEEP.float(), torch.zeros(ROWS), torch.zeros(())], ids=["some", "all", "one"]
)
def test_a_trained_factor_of_zero_gets_its_rows_loss(weights):
    assert run(masked, weights.clone().requires_grad_()) == (False, True)


def overflowing(x, w, b, y):
    x[1], w[0] = 1e30, 1e30


def negative_in_one_row(x, w, b, y):
    x.abs_(), w.abs_(), b.abs_()
    x[1] = -9


@pytest.mark.parametrize(
    ("steps", "spoil"),
    [(lambda z: z, overflowing), (torch.log, negative_in_one_row)],
    ids=["overflow", "log"],
)
def test_finite_inputs_may_still_give_an_unread_row_a_nan(steps, spoil):
    assert run(masked, steps=steps, spoil=spoil) == (True, False)


@pytest.mark.parametrize(
    "steps", [lambda z: 30 * torch.tanh(z / 30), lambda z: z[:, :-1]], ids=["capped", "sliced"]
)
def test_the_usual_steps_are_proved_finite(steps):
    assert run(masked, steps=steps, spoil=lambda x, w, b, y: y.clamp_(max=30))[1]
