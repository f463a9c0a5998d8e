"""What timing decides, and what is kept of it. The clock is made up."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fusepass
from fusepass import tuner
from fusepass._compat import _inductor, _torch
from fusepass.cpu_kernels import choice
from fusepass.runtime import launch, memory, timing
from fusepass.runtime.dispatch import tuning
from fusepass.runtime.dispatch.autotune import EAGER, PRODUCT_ALONE
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.verdicts import ranks, store
from tests.helpers import ALWAYS, export, mlp, ops_run
from tests.ranks import group
from tests.runtime.test_self_check import no_launch, one_value, spoil
from tests.triton_kernels.cases import BF16, F32, arguments, assert_right, problem_of, sketch

KERNEL, LIBRARY = str(choice.EITHER), str(choice.LIBRARY)
SIZE, FEW_ROWS = (128, 256, 128), (16, 512, 512)


def algo(name="gelu", size=SIZE):
    return decide(sketch(name, F32, *size)).algo


@pytest.mark.parametrize(
    ("ms", "wanted"),
    [
        ({KERNEL: 0.95}, choice.EITHER),
        ({KERNEL: 1.1}, choice.LIBRARY),
        ({KERNEL: 0.995}, choice.LIBRARY),
        ({KERNEL: [0.9, 0.9, 1.1]}, choice.LIBRARY),
        ({KERNEL: [0.9, 5] + [0.9] * 10}, choice.EITHER),
        ({KERNEL: [0.5, 0.5, 3]}, choice.EITHER),
    ],
    ids=["faster", "slower", "a tie", "noise", "one interruption", "a busy machine"],
)
def test_an_op_takes_a_kernel_only_on_a_win_beyond_the_noise(ms, wanted, clock):
    clock.ms, call = ms, arguments("gelu", F32, *FEW_ROWS)
    assert_right(launch.gemm(*call), *call)
    timed = len(clock.rounds)
    assert decide(problem_of(*call)).algo == wanted and len(clock.rounds) == timed > 0


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_on_amd_a_tie_leaves_a_layer_to_pytorch_only_if_its_rows_are_fixed(is_dynamic, clock):
    clock.ms, x, weight = {KERNEL: 1.0}, torch.randn(1000, 384), torch.randn(384, 384) / 20
    if is_dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(lambda x, weight: F.linear(x, weight), backend="fusepass")
    torch.testing.assert_close(compiled(x, weight), F.linear(x, weight))
    with ops_run() as names:
        compiled(x, weight)
    assert bool(clock.rounds) == any(name.endswith("mm") for name in names) == (not is_dynamic)


@pytest.mark.parametrize(
    ("ms", "rivals", "fuses"),
    [
        ({KERNEL: 0.8}, [PRODUCT_ALONE], True),
        ({KERNEL: 1.05, "Inductor": 1.2}, [PRODUCT_ALONE, "Inductor"], True),
        ({KERNEL: 1.05, "Inductor": 1.02}, [PRODUCT_ALONE, "Inductor"], False),
        ({KERNEL: 1.5, EAGER: 3, "Inductor": 2}, [PRODUCT_ALONE, EAGER, "Inductor"], True),
        ({KERNEL: 5, EAGER: 2}, [PRODUCT_ALONE, EAGER], False),
    ],
    ids=["clear win", "win", "loss", "heavy epilogue", "clear loss"],
)
def test_the_backend_compiles_its_rival_only_in_doubt(ms, rivals, fuses, clock):
    clock.ms = ms
    decision = decide(sketch("gelu", F32, *SIZE), against_inductor=True)
    raced = list(dict.fromkeys(name for each in clock.rounds for name in each - {KERNEL}))
    assert raced == rivals and decision.choice.rival == raced[-1]
    assert (decision.reason is None) == fuses == (decision.algo == choice.EITHER)


def test_a_compiled_step_reports_both_times_and_a_warm_start_times_nothing(clock, monkeypatch):
    monkeypatch.setattr(_inductor, "compiled", clock.compiled)
    model, x = mlp(hidden=128), torch.randn(128, 128)
    clock.ms, reports = {KERNEL: 1.05, "Inductor": 1.3}, []
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(model[:2], backend="fusepass")(x), model[:2](x))
        reports.append(fusepass.backend_report())
        torch.compiler.reset()
        launch.forget_plans()
        clock.ms = None  # reading it again would fail
    (row,) = reports[0]
    assert (row["fused"], row["kernel"], row["rival"]) == ("matmul+bias+gelu", KERNEL, "Inductor")
    assert (row["microseconds"], row["rival_microseconds"]) == pytest.approx((1050, 1300))
    assert reports[1] == reports[0] and torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1


def test_a_refusal_has_both_times(clock):
    clock.ms = {KERNEL: 1.05}
    reason = decide(sketch("gelu", F32, *SIZE), against_inductor=True).reason
    assert "M=128, N=256, K=128, the fused kernel takes 1.05 ms" in reason and "Inductor 1 ms" in reason


def test_a_rival_that_cannot_be_compiled_leaves_it_to_the_heuristic(clock, lenient, monkeypatch):
    monkeypatch.setattr(_inductor, "compiled", lambda *args: no_launch(*args, None))
    with pytest.warns(UserWarning, match="cannot time float32 .*too many resources"):
        assert decide(sketch("gelu", F32, *SIZE), against_inductor=True).algo == choice.EITHER


def test_a_recompute_takes_the_forwards_algo(clock):
    clock.ms = {KERNEL: 0.5}
    assert algo("gelu", FEW_ROWS) == choice.EITHER
    clock.ms = {KERNEL: 2}
    assert algo("gelu+slope", FEW_ROWS) == algo("residual+slope", FEW_ROWS) == choice.EITHER
    assert algo("gelu", (17, 512, 512)) == choice.LIBRARY


def test_clear_cases_are_not_timed(clock):
    for dtype, size in (BF16, (4096, 4096, 4096)), (F32, (8, 8, 8)), (F32, (65536, 2, 768)):
        decide(sketch("gelu", dtype, *size), against_inductor=True)
    assert not clock.rounds


def test_deterministic_mode_takes_the_heuristic_whatever_was_timed(clock):
    assert algo() == choice.LIBRARY
    timed = len(clock.rounds)
    with torch._inductor.config.patch(deterministic=True):
        assert algo() == algo(size=(256, 256, 128)) == choice.EITHER
    torch.use_deterministic_algorithms(True)
    try:
        assert algo() == choice.EITHER and len(clock.rounds) == timed
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("module", "name", "answer"), [(memory, "free_bytes", 2**16), (_torch, "is_capturing", True)]
)
def test_where_timing_is_impossible_the_heuristic_holds_until_the_process_ends(module, name, answer, clock):
    assert not decide(sketch("gelu", F32, 8, 256, 128)).failure  # too small to time, and checked
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, lambda device: answer)
        assert algo() == choice.EITHER
    assert algo() == choice.EITHER and not clock.rounds
    launch.forget_plans()
    assert algo() == choice.LIBRARY


DAMAGE = {
    "cut short": lambda path: path.write_text(path.read_text()[:50]),
    "no text": lambda path: path.write_bytes(b"\xff"),
    "other fields": lambda path: path.write_text(path.read_text().replace("true", '"yes"')),
    "other JSON": lambda path: path.write_text("[1, 2]"),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unreadable_file_is_measured_again_and_mended(damage, clock, verdicts):
    clock.ms = {KERNEL: 0.5}
    assert algo() == choice.EITHER
    DAMAGE[damage](verdicts / "choices.json")
    for clock.ms in {KERNEL: 2}, None:
        launch.forget_plans()
        assert algo() == choice.LIBRARY


def test_another_cpu_is_measured_anew(clock, as_machine, in_cpp):
    assert algo() == choice.LIBRARY
    clock.ms = {KERNEL: 0.5}
    as_machine(in_cpp._replace(l2_bytes=2**22))
    assert algo() == choice.EITHER


def test_a_folder_that_cannot_be_written_warns_once_and_stops_only_tuning(clock, verdicts):
    verdicts.touch()
    with pytest.warns(UserWarning, match="cannot store its verdicts.*FUSEPASS_CACHE_DIR") as caught:
        assert algo() == algo(size=FEW_ROWS) == choice.LIBRARY
    assert len(caught) == 1
    with pytest.raises(tuning.TuningError, match="cannot be written"):
        tuning.measure([sketch("gelu", F32, *SIZE)])


def test_writers_at_once_lose_nothing_and_the_first_choice_holds(monkeypatch):
    monkeypatch.setattr(store, "_known", lambda: store._Choices("", {}))  # each is a process of its own

    def write(index):
        store.add(f"own {index}", store.Choice(KERNEL, True, 1.0))
        return store.add("shared", store.Choice(str(index), True, 1.0))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(8)))) == 1
    assert len(json.loads((store.folder() / "choices.json").read_text())[1]) == 9


def test_ranks_on_other_machines_take_the_first_choice_and_none_waits(clock, monkeypatch, tmp_path):
    def as_rank(number, ms):
        monkeypatch.setattr(store, "folder", lambda: tmp_path / str(number) / "verdicts")
        launch.forget_plans()
        clock.ms = ms

    # Before the job, they measured one case differently.
    for number, ms in enumerate([0.5, 2]):
        as_rank(number, {KERNEL: ms})
        assert algo() == [choice.EITHER, choice.LIBRARY][number]
    shared = dist.HashStore()
    monkeypatch.setattr(ranks, "is_job", lambda: True)
    monkeypatch.setattr(_torch, "default_store", lambda: shared)
    as_rank(0, {KERNEL: 0.5})
    key = fusepass.inductor_pass().uuid()
    assert algo(size=FEW_ROWS) == choice.EITHER
    as_rank(1, None)
    assert algo() == algo(size=FEW_ROWS) == choice.EITHER and fusepass.inductor_pass().uuid() == key


def choose_as_rank(folder):
    """Each rank has a folder and a clock of its own, and only the first ever sees the second size."""
    rank = dist.get_rank()
    variables = {"TRITON_INTERPRET": "0", "FUSEPASS_TIMING": "1"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(store, "folder", lambda: folder / str(rank) / "verdicts"),
        mock.patch.object(
            timing, "one_round", lambda calls, _: dict.fromkeys(calls, 1.0) | {KERNEL: rank + 0.5}
        ),
    ):
        return [algo(size=size) for size in [SIZE, FEW_ROWS][: 2 - rank]]


@pytest.mark.slow
def test_the_ranks_of_a_real_job_agree(tmp_path):
    with group(2, tmp_path) as run:
        first, second = run(choose_as_rank, tmp_path)
    assert first == [*second, choice.EITHER]


def test_timing_keeps_inductors_cache_key_and_tuning_changes_it(clock):
    before = fusepass.inductor_pass().uuid()
    assert algo() == choice.LIBRARY
    launch.forget_plans()
    assert fusepass.inductor_pass().uuid() == before
    clock.ms = {KERNEL: 0.5}
    tuning.measure([sketch("gelu", F32, *SIZE)])
    assert algo() == choice.EITHER and fusepass.inductor_pass().uuid() != before


def test_recording_collects_distinct_calls_from_any_thread(in_cpp):
    forward, backward = (arguments(name, F32, 4, 8, 8) for name in ("gelu", "times slope"))
    with tuner.recording() as calls, ThreadPoolExecutor(1) as pool:
        launch.gemm(*forward)
        launch.gemm(*forward)
        pool.submit(launch.gemm, *backward).result()
    launch.gemm(*arguments("gelu", F32, 5, 8, 8))
    assert calls == [problem_of(*forward), problem_of(*backward)]


@pytest.mark.parametrize("exported", [False, True], ids=["compiled", "exported"])
def test_tune_stores_a_winner_for_each_product_which_holds_even_without_timing(exported, clock, monkeypatch):
    def loss(x, w, head, labels):
        return F.cross_entropy(F.gelu(x @ w) @ head, labels)

    args = [*(torch.randn(size).requires_grad_() for size in [(8, 16), (16, 32), (32, 200)]), torch.arange(8)]
    clock.ms = {KERNEL: 0.5}
    rows = fusepass.tune(*([export(loss, *args)] if exported else [loss, *args]), backward=True)
    assert {tuple(row) for row in json.loads(json.dumps(rows))} == {
        ("card", "case", "route", "microseconds", "chosen")
    }
    first = {row["route"]: row["microseconds"] for row in rows if row["case"] == "float32 M<=8 N<=64 K<=64"}
    assert first == {KERNEL: 500}
    assert any(row["case"].endswith("loss") and row["chosen"] for row in rows)
    monkeypatch.setenv("FUSEPASS_TIMING", "0")
    assert decide(problem_of(*args[:2], [], "v1; t0 = gelu(acc); store t0")).algo == choice.EITHER


@pytest.mark.parametrize("fault", [one_value, no_launch], ids=lambda fault: fault.__name__)
def test_tuning_survives_a_failing_candidate(fault, clock, lenient, monkeypatch):
    spoil(monkeypatch, fault, [choice.FEW_ROWS])
    clock.ms = {"tiles": 0.5}
    with pytest.warns(UserWarning, match="'few-rows' failed"):
        rows = tuning.measure([sketch("gelu", F32, *FEW_ROWS)])
    found = [(row["route"], row["microseconds"], row["chosen"]) for row in rows]
    assert found == [
        (LIBRARY, 1000, False),
        (KERNEL, None, False),
        ("tiles", 500, True),
        ("few-rows", None, False),
    ]


def test_tuning_never_times_a_library_that_is_sure_to_lose(clock):
    rows = tuning.measure([sketch("gelu", BF16, *FEW_ROWS)])
    assert [row["route"] for row in rows] == [KERNEL] and LIBRARY not in set.union(*clock.rounds)


def test_tune_says_when_nothing_fuses(device):
    with pytest.raises(tuning.TuningError, match="no fused product ran"):
        fusepass.tune(export(mlp(torch.nn.Identity(), device=device), torch.ones(4, 16, device=device)))


def test_a_time_that_other_programs_disturbed_is_not_kept(clock, monkeypatch):
    monkeypatch.setattr(timing.Preemptions, "seconds", lambda _: 20)
    clock.is_busy = True
    assert algo() == choice.EITHER and clock.rounds
    with pytest.raises(tuning.TuningError, match="other programs disturb the timing"):
        tuning.measure([sketch("gelu", F32, *SIZE)])
    clock.is_busy = False
    launch.forget_plans()
    assert algo() == choice.LIBRARY


def test_inductors_deterministic_option_holds_for_its_own_graph_alone(clock):
    def run(rows, **options):
        x, w = (torch.randn(size, requires_grad=True) for size in [(rows, 128), (128, 256)])
        step = torch.compile(
            lambda x, w: F.gelu(F.gelu(x @ w) @ w.T), backend="fusepass", options=ALWAYS | options
        )
        step(x, w).sum().backward()

    run(128, deterministic=True)
    assert not clock.rounds
    run(128)
    assert clock.rounds


@pytest.mark.parametrize("trouble", ["memory", "compiler", "busy"])
def test_inductor_does_not_keep_a_graph_that_was_compiled_in_passing_trouble(
    trouble, clock, lenient, monkeypatch, tmp_path
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    clock.ms, x = {KERNEL: 0.5}, torch.randn(256, 256)

    def compiled():
        torch.compiler.reset()
        launch.forget_plans()
        torch._dynamo.utils.counters.clear()
        torch.compile(lambda x: F.gelu(x @ x), backend="fusepass")(x)
        row = fusepass.backend_report()[0]
        return bool(row["fused"] and row["microseconds"]), bool(
            _inductor.replayed_counter()["fxgraph_cache_hit"]
        )

    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(timing.Preemptions, "seconds", lambda _: 20)
        patch.setattr(clock, "is_busy", trouble == "busy")
        if trouble == "memory":
            patch.setattr(memory, "free_bytes", lambda device: 0)
        if trouble == "compiler":
            spoil(patch, no_launch)
        assert compiled() == (False, False)
    assert [compiled(), compiled()] == [(True, False), (True, True)]


def test_an_mpi_job_chooses_alone(monkeypatch):
    for name, answer in {"is_initialized": True, "get_world_size": 2, "get_backend": "mpi"}.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    assert ranks.agreed("key", "offer") == "offer"


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/memory.current": 700, "job/step/memory.max": "max"}),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 700}),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_is_within_the_containers_limit(line, files, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    stat = os.path.join(os.path.dirname(next(iter(files))), "memory.stat")
    files |= {"proc/meminfo": "MemAvailable:   5 kB", stat: "file 90\ninactive_file 50"}
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    for groups, free in ("", 5120), (line, 250):
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        assert memory.free_bytes(torch.device("cpu")) == free
