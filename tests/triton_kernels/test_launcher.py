"""The cached launch path against Triton's own, down to the bytes that reach a stub driver."""

import gc
import struct
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fusepass._compat import _triton
from fusepass.runtime import launch
from fusepass.triton_kernels.common import launcher, plans
from tests.triton_kernels import algos, stub_gpu
from tests.triton_kernels.cases import (
    BF16,
    F16,
    F32,
    H100,
    arguments,
    inputs_of,
    problem_of,
    slow_but,
    unfilled,
)

SIZE = 8192, 3072, 768


def call_of(name, dtype, size=SIZE):
    return arguments(name, dtype, *size[:3], make=unfilled, batch=size[3:])


def both_ways(algo, name, dtype, size, gpu=H100):
    """What the driver gets from a plan, and from Triton's JIT for the same tensors."""
    call = call_of(name, dtype, size)
    inputs = inputs_of(*call)
    with mock.patch.object(launcher, "ready", wraps=launcher.ready) as ready:
        plan = plans.product_plan(problem_of(*call), algo, gpu)
    steps, tensors, empty = [each.args[0] for each in ready.call_args_list], [*inputs], torch.empty
    kernels = [launcher.compiled(step) for step in steps]

    def allocate(*args, **kwargs):
        tensors.append(empty(*args, **kwargs))
        return tensors[-1]

    with stub_gpu.pretending(stream=0x5EED):
        with stub_gpu.launches(kernels) as ours, mock.patch.object(torch, "empty", allocate):
            plan(*inputs)
        with stub_gpu.launches(kernels) as tritons:
            for step in steps:
                step.kernel[(step.programs,)](**launcher.jit_arguments(step, tensors))
    return ours, tritons, [tensor.data_ptr() for tensor in tensors]


def with_warnings(change, *args):
    flat_launcher = {
        None: _triton.flat_launcher,
        "a name": mock.Mock(side_effect=AttributeError("launcher_cls")),
        "the launcher's parameters": lambda *args: (lambda: None, [None] * 9),
    }[change]
    with (
        mock.patch.object(_triton, "flat_launcher", flat_launcher),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        ours, tritons, _ = both_ways(*args)
    return ours, tritons, [str(each.message) for each in caught if "fusepass" in str(each.message)]


LAUNCHED = [
    (algos.TURNS, "gelu+slope", F16, SIZE),
    (algos.MEDIUM, "times slope", BF16, SIZE),
    (algos.DECODE, "everything", BF16, (33, 37, 67)),
    (algos.TURNS, "gated dropout", BF16, (1024, 2816, 1024, 4)),
    (algos.TURNS, "dropout", BF16, (8200, 3072, 776)),
    (algos.TURNS, "everything", BF16, (8200, 3072, 776)),
    (algos.TURNS, "gated backward", BF16, (8200, 3072, 776)),
    (algos.MEDIUM, "gated dropout", BF16, (1024, 2816, 1024, 4)),
    (algos.LARGE_FP32, "no sides", F32, SIZE),
]


@pytest.mark.parametrize(("algo", "name", "dtype", "size"), slow_but(LAUNCHED[:4], LAUNCHED), ids=str)
def test_plan_launches_what_the_jit_would(algo, name, dtype, size, offline):
    ours, tritons, warned = offline(with_warnings, None, algo, name, dtype, size)
    assert ours == tritons and not warned
    assert ours and all(each.parameters and each.stream == 0x5EED for each in ours)


@pytest.mark.parametrize("change", ["a name", "the launcher's parameters"])
@pytest.mark.parametrize(("algo", "name", "dtype", "size"), LAUNCHED[:3], ids=str)
def test_tritons_launcher_takes_over_where_its_private_names_change(change, algo, name, dtype, size, offline):
    ours, tritons, warned = offline(with_warnings, change, algo, name, dtype, size)
    assert ours == tritons != []
    assert warned and all("cached launcher does not work" in message for message in warned)


def test_another_vendors_gpu_takes_tritons_launcher(offline):
    ours, tritons, warned = offline(with_warnings, "a name", *LAUNCHED[1], H100._replace(vendor="other"))
    assert ours == tritons != [] and not warned


def test_tensor_maps_describe_the_right_tensors(offline):
    (product, _), _, (a, b, slope, out, _, _) = offline(both_ways, algos.TURNS, "times slope", F16, SIZE)
    maps = [struct.unpack_from("8Q", each) for each in product.parameters if len(each) == 128]
    f16, swizzle_128_bytes = 6, 3
    assert maps == [
        # address, dtype, rows, columns, bytes between rows, rows and columns of one copy, swizzle
        (a, f16, 8192, 768, 1536, 128, 64, swizzle_128_bytes),
        (b, f16, 768, 3072, 6144, 64, 64, swizzle_128_bytes),
        (slope, f16, 8192, 3072, 6144, 128, 64, swizzle_128_bytes),
        (out, f16, 8192, 3072, 6144, 128, 64, swizzle_128_bytes),
    ]
    assert (product.grid, product.block) == ((132, 1, 1), (384, 1, 1))


def maps_for_old_and_new_addresses():
    a, b, sides, text = call_of("gelu", F16)
    step = plans.fitted(problem_of(a, b, sides, text), algos.TURNS, H100).launch(
        problem_of(a, b, sides, text), H100
    )
    torch.cuda.set_device(0)
    run, counts = launcher.ready(step, H100), []
    with stub_gpu.launches([launcher.compiled(step)]) as seen:
        for addresses in ([16, 32, 48, 64], [16, 32, 48, 64], [80, 32, 48, 64]):
            before = stub_gpu.maps_encoded()
            run(0, [SimpleNamespace(data_ptr=address.__index__) for address in addresses])
            counts.append(stub_gpu.maps_encoded() - before)
    return counts, [struct.unpack_from("Q", each.parameters[0])[0] for each in seen]


def test_tensor_map_is_encoded_once_for_each_address(offline):
    assert offline(maps_for_old_and_new_addresses) == ([3, 0, 1], [16, 16, 80])


def launches_from_new_threads(cold):
    calls, together = [call_of("gelu", F16) for _ in range(2)], threading.Barrier(2)
    launch.forget_plans()
    if not cold:
        launch.gemm(*call_of("gelu", F16))

    def work(call):
        together.wait()
        return launch.gemm(*call)

    with stub_gpu.launches() as seen, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, calls))
    return [each.block for each in seen]


@pytest.mark.parametrize("cold", [True, False])
def test_threads_with_no_cuda_context(cold, offline):
    assert offline(launches_from_new_threads, cold) == [(384, 1, 1)] * 2


def guards_used(current_device):
    call = call_of("gelu", F16)
    launch.gemm(*call)
    with stub_gpu.pretending(current_device=current_device, guards=0):
        launch.gemm(*call)
        return stub_gpu.state.guards


def test_gpu_is_switched_only_if_another_is_current(offline):
    assert (offline(guards_used, None), offline(guards_used, 1)) == (0, 1)


def kernels_for_row_counts(name, dtype, row_counts):
    with stub_gpu.launches() as seen:
        for rows in row_counts:
            launch.gemm(*call_of(name, dtype, (rows, 3072, 768)))
    return len({each.cubin_address for each in seen})


@pytest.mark.parametrize(
    ("name", "dtype", "row_counts", "kernels"),
    [
        ("gelu", F16, range(1, 17), 1),
        ("times slope", BF16, range(60, 160), 2),
        ("gelu", F16, range(8100, 8200), 1),
    ],
)
def test_no_kernel_is_compiled_for_a_new_row_count(name, dtype, row_counts, kernels, offline):
    assert offline(kernels_for_row_counts, name, dtype, row_counts) == kernels


def tensors_alive_after_a_call():
    launch.forget_plans()
    a, b, sides, text = call_of("times slope", F16)
    references = [weakref.ref(tensor) for tensor in (a, b, *sides, *launch.gemm(a, b, sides, text))]
    del a, b, sides
    gc.collect()
    return sum(reference() is not None for reference in references)


def test_plan_keeps_no_tensor(offline):
    assert offline(tensors_alive_after_a_call) == 0
