"""Private names of Dynamo, AOTAutograd and Inductor. Importing them takes seconds, so only compiling does."""

import contextlib
import functools
import operator
import os
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config
from torch._dynamo import register_backend
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import aoti_compile_and_package, config, inductor_prims
from torch._inductor.async_compile import get_compile_threads
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.cache_dir_utils import cache_dir, triton_cache_dir
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusepass._compat import _graph_breaks
from fusepass._compat._torch import in_memory

__all__ = [
    "CustomGraphPass",
    "CustomPartitionerFn",
    "aoti_compile_and_package",
    "cache_dir",
    "compile_fx",
    "get_donated_idxs",
    "min_cut_rematerialization_partition",
    "register_backend",
    "select_decomp_table",
]


def settings(mode: str | None, options: dict[str, Any]) -> Any:
    """Inductor's own reading of `mode` and `options`, with its checks. It has `config` and `reset()`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def setting(patches: dict[str, Any], name: str) -> Any:
    return patches[name] if name in patches else getattr(config, name)


def draw_seed(device: torch.device) -> torch.Tensor:
    """As a dropout of Inductor's does. A graph's seeds are drawn together, in the order of these calls."""
    return inductor_prims.seed(device)


def compile_threads() -> int:
    return get_compile_threads()


def tunes_products() -> bool:
    return config.max_autotune or config.max_autotune_gemm


def seconds_on_gpu(call: Callable[[], object]) -> float:
    """With a cold L2, and without the host's time. The caller decides whether determinism allows timing."""
    return benchmarker.benchmark_gpu(call, is_vetted_benchmarking=True) / 1000


def compiled(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Inductor's code for a function of tensors, with no wrapper. It may be compiling another graph."""
    alone = {
        "post_grad_custom_pre_pass": None,
        "post_grad_custom_post_pass": None,
        "fx_graph_cache": False,
        "fx_graph_remote_cache": False,
        "triton.cudagraphs": False,
        "cpp_wrapper": False,
    }
    with torch._guards.tracing(None), V.set_aot_compilation(False), config.patch(alone):
        module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
        fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        with V.set_fake_mode(fakes[0].fake_mode):
            code = compile_fx_inner(module, fakes, is_inference=True)
    return lambda *tensors: code(list(tensors))


def keeping_sizes_of_one_dynamic() -> contextlib.AbstractContextManager[Any]:
    """Under `backed_size_oblivious`, Inductor's views would still tie a graph to a first batch of one."""
    if not torch.fx.experimental._config.backed_size_oblivious:
        return contextlib.nullcontext()
    compute = fake_impls._compute_stride

    def strides(size: Any, stride: Any, new: Any, size_oblivious: bool = False) -> Any:
        return compute(size, stride, new, True) or compute(size, stride, new, size_oblivious)

    return mock.patch.object(fake_impls, "_compute_stride", strides)


def choose_triton_cache(device: torch.device) -> None:
    """Inductor does this at its first kernel. One of ours compiled before that would not be found again."""
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(device.index)


def keep_inputs_of_subgraphs(graph: Graph) -> None:
    """Stops a backward from overwriting its saved tensors, if it has a nested region, a cond or a loop.

    Inductor looks a subgraph's inputs up among the numbers of the outer graph's saved tensors. It then
    overwrites tensors that are still needed, and the gradients are wrong (pytorch#192840).
    """
    if get_donated_idxs() and any(map(_is_subgraph, graph.find_nodes(op="get_attr", sort=False))):
        _donate_nothing()


def _is_subgraph(node: Node) -> bool:
    held = operator.attrgetter(str(node.target))(node.graph.owning_module)
    # Flex attention's functions become part of its kernel.
    return isinstance(held, GraphModule) and any(
        "flex_attention" not in str(user.target) for user in node.users
    )


def _donate_nothing() -> None:
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    metadata.bw_donated_idxs = []


def before_backward(compiled: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the backward of each call this pre-hook."""

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        results = compiled(*args)
        trained = (x for x in results if isinstance(x, torch.Tensor) and x.requires_grad)
        for node in {(x if x._base is None else x._base).grad_fn for x in trained}:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_prehook(hook)
        return results

    return run


def with_resolved_gradients(compiled: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    trains = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    return before_backward(compiled, _resolved) if trains else compiled


def _resolved(grads: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...] | None:
    """Autograd may only flag a gradient as negated or as zero, and generated code would read its memory."""
    # Compiled autograd traces hooks, and cannot trace these flags.
    return None if torch.compiler.is_compiling() else tuple(map(in_memory, grads))


def replayed_counter() -> Counter[str]:
    """What a pass adds to this is stored with the compiled graph, and added again on a cache hit."""
    return counters["inductor"]


def is_backward(graph: Graph) -> bool:
    return any(node.name.startswith("tangents_") for node in graph.find_nodes(op="placeholder"))


def trace_only(
    module: GraphModule,
    inputs: Sequence[Any],
    finish: Callable[[GraphModule, bool], Callable[..., Any]],
    patches: dict[str, Any],
) -> Any:
    """Runs Inductor up to its code generation, then `finish(graph, is_backward)` on both graphs at once."""

    def inner_compile(graph: GraphModule, inputs: Sequence[Any], is_backward: bool = False, **_: Any) -> Any:
        view_to_reshape(graph)
        if is_backward:
            # No generated code will reuse the saved tensors' memory, so retain_graph need not be refused.
            _donate_nothing()
        return make_boxed_func(finish(graph, is_backward))

    # Eager's random numbers, and no padding that depends on timings of this GPU.
    patches = {"fallback_random": True, "shape_padding": False} | patches
    # On a CPU, Inductor writes very small products as sums.
    products = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
    with config.patch(patches):
        table = {
            op: rule
            for op, rule in select_decomp_table().items()
            if getattr(op, "overloadpacket", None) not in products
        }
    with aot_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True):
        return compile_fx(module, inputs, inner_compile, patches, table)


@contextlib.contextmanager
def compiled_once(model: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`torch.compile` for a tool. It neither hits Dynamo's recompile limit nor uses up the user's."""
    codes: list[types.CodeType] = []

    def noting_backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        codes.append(InstructionTranslator.current_tx().f_code)
        _graph_breaks.catch_up()
        return backend(module, inputs)

    if isinstance(model, torch._dynamo.OptimizedModule):
        model = model._orig_mod
    try:
        with (
            torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize),
            _graph_breaks.apart(),
        ):
            yield torch.compile(model, backend=noting_backend, dynamic=False)
    finally:
        for code in codes:
            torch._dynamo.reset_code(code)


# The logger behind TORCH_TRACE. Its records have no message.
TRACE_LOGGER = "torch.__trace"
