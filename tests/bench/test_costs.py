"""The benchmarks of what choosing costs. No test here holds a time to a target."""

import random

import pytest
import torch

from bench import compile_time, random_shapes
from bench.contenders import BACKEND


def test_a_seed_draws_the_same_varied_cases():
    first, second = (
        [random_shapes.draw(own, "cpu") for _ in range(100)] for own in map(random.Random, (0, 0))
    )
    assert [case.name for case in first] == [case.name for case in second]
    assert len({(case.dtype, case.train, case.name.split("-")[0]) for case in first}) == 18


def test_a_loss_counts_only_beyond_the_noise():
    assert random_shapes.loses([104, 105, 105, 106, 107], [99, 100, 100, 100, 101])
    assert not random_shapes.loses([95, 100, 105, 110, 115], [99, 100, 100, 100, 101])


@pytest.mark.slow
def test_both_measure_a_tiny_case(in_cpp):
    case = random_shapes.draw(random.Random(0), "cpu")._replace(dtype=torch.float32, tiny=True)
    row = random_shapes.measure(case, "cpu")
    assert row["taken"] == 0 < row["speed-up"] and "with a product taken" not in random_shapes.summary([row])
    assert compile_time.compile_seconds(BACKEND, "cpu", tiny=True) > 0
