"""Seeded programs on each route and target. `python -m tests.generated` runs any number of them."""

import collections
from unittest import mock

import pytest
import torch

import fusepass
from fusepass.runtime import plans, settings
from fusepass.runtime.loss import row_chunks
from tests.conftest import HAS_GPU
from tests.generated import cases, routes, usage
from tests.generated.data import Input
from tests.generated.programs import Program

KERNELS = "gpu" if HAS_GPU else "interpreter" if settings.interpreting() else "cpu"
# By what each costs. No two runs share a seed.
RUNS = [
    ("traced", "aten", 100),
    ("traced", KERNELS, 15),
    ("exported", "aten", 10),
    ("decomposed", "aten", 8),
    ("saved", "aten", 8),
    ("recorder", "aten", 20),
    ("recorder", KERNELS, 6),
    ("backend", KERNELS, 3),
    ("traced", "cpu", 12),
    ("recorder", "cpu", 4),
    ("backend", "cpu", 3),
]
WITH_FORMS = [("traced", "aten", 40), ("exported", "aten", 6), ("recorder", "aten", 8), ("traced", "cpu", 6)]
ALL_RUNS = [*RUNS, *WITH_FORMS, (routes.DYNAMIC, KERNELS, 2), (routes.DYNAMIC, "cpu", 3)]


@pytest.mark.parametrize(("route", "target", "count"), ALL_RUNS)
def test_generated_programs(route, target, count):
    seed, outcomes = ALL_RUNS.index((route, target, count)), collections.Counter()
    forms = (route, target, count) in WITH_FORMS
    for number in range(count):
        case = cases.draw(seed, number, target, route, forms)
        try:
            outcomes[cases.check(case, target)] += 1
        except Exception as error:
            again = f"--seed {seed} --first {number} --route {route} --target {target}" + " --forms" * forms
            raise AssertionError(f"python -m tests.generated 1 {again}\n{case}") from error
    assert outcomes[cases.FUSED] >= count / 3, outcomes
    assert outcomes[cases.INVALID] + outcomes[cases.AS_INDUCTOR] <= 1 + count / 6, outcomes


@pytest.mark.parametrize(
    ("route", "target", "count"),
    [("traced", "aten", 60), ("saved", "aten", 4), ("recorder", "aten", 10), ("recorder", "cpu", 4)],
)
def test_generated_int8_layers(route, target, count):
    drawn = [cases.draw(count, number, target, route, int8=True) for number in range(count)]
    assert [cases.check(case, target) for case in drawn].count(cases.FUSED) >= count / 2


@pytest.mark.parametrize(
    ("route", "count"), [("exported", 60), ("backend", 6), (routes.DYNAMIC, 3), ("prepared", 6)]
)
def test_what_users_do_around_a_call(route, count, in_cpp):
    outcomes = collections.Counter()
    for number in range(count):
        use = usage.draw(0, number, route)
        try:
            outcomes[usage.check(use)] += 1
        except Exception as error:
            again = f"--usage --first {number} --route {route}"
            raise AssertionError(f"python -m tests.generated 1 {again}\n{use}") from error
    assert outcomes[cases.FUSED] >= count / 3, outcomes


@pytest.mark.parametrize(("target", "forms"), [("cpu", False), ("cpu", True), (KERNELS, False)])
def test_generated_dropouts(target, forms):
    drawn = [cases.draw(0, number, target, routes.DROPOUT, forms) for number in range(2)]
    assert {cases.check(case, target) for case in drawn} == {cases.FUSED}


@pytest.mark.parametrize("forms", [False, True])
def test_generated_casts_of_weights(forms, in_cpp):
    drawn = [cases.draw(0, number, "cpu", routes.NARROWED, forms) for number in range(3)]
    assert cases.FUSED in [cases.check(case, "cpu") for case in drawn]


@pytest.mark.parametrize(("route", "mark"), [(routes.ATTENTION, "attention"), (routes.LINKS, "same rows")])
def test_generated_composites(route, mark, in_cpp):
    reports = []
    for number in range(4):
        cases.check(cases.draw(0, number, "cpu", route), "cpu")
        reports.append(fusepass.backend_report().full())
    assert any(mark in str(report) for report in reports)


# Programs of seed 1 that are right, and whose rounding one eager run does not show.
UNLUCKY = {
    "a tie with a saturated sigmoid": 3268,
    "a ReLU shut by a cancelling sum": 5223,
    "a ReLU shut by a saturated sigmoid": 6638,
    "one smoothed class": 11928,
    "one smoothed class, subnormal": 14279,
    "a sum that cancels exactly": 17112,
    "one rounded factor in a whole gradient": 6283,
    "a few rounded factors in a whole gradient": 19674,
    "inf at a bound": 6280,
    "inf at a bound after a sum": 13054,
    "inf at a bound in bf16": 18236,
    "inf at a ReLU that underflows": 9532,
    "inf at a ReLU after GELU's tail": 16967,
    "the end of fp16's range": 12617,
}


@pytest.mark.parametrize("number", UNLUCKY.values(), ids=UNLUCKY)
def test_no_false_alarm(number):
    assert cases.check(cases.draw(1, number, "aten"), "aten") == cases.FUSED


def test_no_false_alarm_where_eagers_softmax_sums_to_exactly_one():
    assert cases.check(cases.draw(23, 162, "aten"), "aten") == cases.FUSED


@pytest.mark.slow
@pytest.mark.parametrize("number", [13817, 15814])
def test_a_detached_alias_of_an_output_crashes_inductors_own_backward_graph(number):
    assert cases.check(cases.draw(1, number, "aten"), "aten") == cases.AS_INDUCTOR


def case_of(expression, route, *more):
    operands = (Input(shape, torch.float32, "normal", grad=True) for shape in ((9, 4), (4, 21)))
    program = Program(
        f"def program(x, w{', y' * len(more)}):\n    return [{expression}]", (*operands, *more), 0
    )
    return cases.Case(program, route, "normal", lowered=True)


@pytest.mark.parametrize("route", ["traced", "decomposed"])
@pytest.mark.parametrize("written", ["y", "y[:1]", "w"])
def test_int8_weights_and_scales_may_be_overwritten_before_the_backward(written, route):
    source = f"def program(x, w, y):\n    return [(x @ (y * w)).relu(), {written}.neg_()][:1]"
    x, w = Input((9, 4), torch.float32, "normal", grad=True), Input((21,), torch.float32, "normal")
    case = cases.Case(Program(source, (x, w, Input((4, 21), torch.int8, "any")), 0), route, "normal", True)
    assert cases.check(case, "aten") == cases.FUSED


def test_a_dynamic_width_may_be_viewed_in_groups_larger_than_a_typical_size():
    assert cases.check(cases.draw(5, 34, "cpu", routes.DYNAMIC, int8=True), "cpu") == cases.FUSED


def test_lowered_thresholds_give_a_small_loss_the_routes_of_a_large_one():
    case = case_of("F.cross_entropy(x @ w, y)", "recorder", Input((9,), torch.int64, "last", 21))
    with mock.patch.object(row_chunks, "with_gradients", wraps=row_chunks.with_gradients) as kept:
        assert cases.check(case, "aten") == cases.FUSED
    assert max(len(call.args[2]) for call in kept.call_args_list) > 1  # its chunks of rows


def test_a_gradient_that_cancels_exactly_in_eager_may_keep_a_rounding_error():
    loss = "F.cross_entropy(x @ w[:, :1], y, label_smoothing=0.1, reduction='sum')"
    assert cases.check(case_of(loss, "traced", Input((9,), torch.int64, "random", 1)), "aten") == cases.FUSED


def test_the_checker_follows_a_relu_before_a_loss():
    case = case_of("F.cross_entropy(F.relu(x @ w), y)", "traced", Input((9,), torch.int64, "random", 21))
    assert cases.check(case, KERNELS) == cases.FUSED


@pytest.mark.parametrize("route", ["traced", "recorder"])
def test_a_crash_of_ours_is_not_blamed_on_pytorch(route):
    """This one needs no pattern, so a control run through fusepass would crash too."""
    crash = mock.patch.object(fusepass.frontends.passes, "run_patterns", side_effect=RuntimeError("ours"))
    with (
        crash,
        mock.patch.object(routes, "by_inductor", lambda f, dynamic: f),
        pytest.raises(Exception, match="ours"),
    ):
        cases.check(case_of("F.gelu(x @ w)", route), "aten")


def test_a_wrong_result_of_ours_is_not_excused_by_another_of_inductors():
    def doubled(*args, right=plans.evaluate_product):
        return tuple(2 * y for y in right(*args))

    wrong_too = mock.patch.object(
        routes, "by_inductor", lambda f, dynamic: lambda *xs: [3 * y for y in f(*xs)]
    )
    with wrong_too, mock.patch.object(plans, "evaluate_product", doubled), pytest.raises(cases.WrongResults):
        cases.check(case_of("F.gelu(x @ w)", "recorder"), "aten")
