"""The one way from Dynamo's graph to fused ones, for the backend, `Recorder`, `explain` and packages.

Heads fuse in Dynamo's graph, before autograd has saved their logits. A training step fuses right after it is
split. What is left fuses in Inductor's first pass over each graph, and lowering.py then writes the calls.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from fusepass._compat import _inductor
from fusepass.engine.nodes import graph_modules, op_name
from fusepass.engine.rewrite import PARTNER
from fusepass.engine.run import run_patterns
from fusepass.frontends.compile import attention, recorded
from fusepass.frontends.compile.dropout_masks import read_seeds_in_place, take_masks
from fusepass.frontends.compile.fusion import LOWERED_BY, Fusion
from fusepass.frontends.compile.int8 import quantise_in_kernels, round_scales_in_kernels
from fusepass.frontends.compile.narrowed_weights import narrow_weights
from fusepass.frontends.compile.partitioner import Partitioner
from fusepass.frontends.compile.precompile import choose_for_losses, precompile
from fusepass.frontends.compile.recomputed_steps import keep_steps_after_saved_tensors
from fusepass.patterns.attention.written import WRITTEN
from fusepass.patterns.links import LINKS
from fusepass.report.drawing.sketch import ORIGIN, Sketch
from fusepass.runtime import settings

# Takes a fused graph, whether it is a backward, and its sketches. It returns what runs in the graph's place.
Finish = Callable[[GraphModule, bool, list[Sketch]], Callable[..., Any]]

_PRE_PASS, _JOINT_PASS = "post_grad_custom_pre_pass", "joint_custom_pre_pass"


class PostGradPass(_inductor.CustomGraphPass):
    def __init__(self, fusion: Fusion, before: Sequence[Callable[[Graph], None]] = ()) -> None:
        self.fusion, self.before = fusion, before

    def __call__(self, graph: Graph) -> None:
        sketch = self.fuse(graph)
        take_masks(graph, self.fusion)
        read_seeds_in_place(graph)
        if not _inductor.setting({}, "freezing"):  # which casts each weight once and for all
            narrow_weights(graph)
            round_scales_in_kernels(graph)
        quantise_in_kernels(graph)
        precompile(graph)
        choose_for_losses(graph)
        _inductor.keep_inputs_of_subgraphs(graph)
        if self.fusion.has_own_kernels:
            _link(graph, sketch)
        for node in graph.nodes:
            if op_name(node).startswith("fusepass."):
                node.meta[LOWERED_BY] = self.fusion
        recorded.add(sketch)

    def fuse(self, graph: Graph, name: str | None = None) -> Sketch:
        for other in self.before:
            other(graph)
        return self.fusion.run(graph, name, is_last=True)

    def uuid(self) -> str | None:
        key = self.fusion.uuid(self.before)
        # Inductor's own key leaves out which saved tensors a backward may overwrite. One compiled for
        # retain_graph=True could then get cached code that does, and be wrong the second time.
        return key and f"{key} {_inductor.get_donated_idxs()}"


def _link(graph: Graph, sketch: Sketch) -> None:
    rows = {product.name: product.row for product in sketch.products}
    for outcome in run_patterns(
        graph, [x for x in LINKS if x.name not in settings.disabled()], compiled=True
    ).values():
        metas = (meta for node in outcome.nodes for meta in (node.meta, node.meta.get(PARTNER, {})))
        for row in filter(None, (rows.get(meta.get(ORIGIN, "")) for meta in metas)):
            row["linked"] = outcome.fused


class WrittenAttentionPass(PostGradPass):
    """For the joint graph, before Inductor's own passes."""

    def __call__(self, graph: Graph) -> None:
        for other in self.before:
            other(graph)
        with self.fusion.deciding():
            run_patterns(graph, [WRITTEN], compiled=True)


class PassAlone(PostGradPass):
    """For an Inductor that runs without our partitioner."""

    def __call__(self, graph: Graph) -> None:
        keep_steps_after_saved_tensors(graph)
        super().__call__(graph)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    fusion: Fusion,
    patches: dict[str, Any],
    finish: Finish | None = None,
) -> Callable[..., Any]:
    """`patches` are Inductor's settings. With `finish`, Inductor stops before it generates any code."""
    if finish:
        fusion, patches = dataclasses.replace(fusion, generates_code=False), {"freezing": False} | patches
    early = _before_the_users_pass(fusion, patches)
    finished = early.run_early(module)
    if early.has_own_kernels and not _inductor.setting(patches, "fallback_random"):
        for _, each in graph_modules(module):
            attention.take_dropout(each)
    patches = with_fusion(patches, fusion, is_inference=not torch.is_grad_enabled())

    def fuse_and_finish(graph: GraphModule, is_backward: bool) -> Callable[..., Any]:
        name, sketches = "backward" if is_backward else "forward", []
        for path, each in graph_modules(graph):
            sketches.append(patches[_PRE_PASS].fuse(each.graph, f"{name} {path}".strip()))
            each.recompile()
        return finish(graph, is_backward, sketches)  # type: ignore[misc]

    if finish:
        return finished(_inductor.trace_only(module, inputs, fuse_and_finish, patches))
    with _inductor.keeping_sizes_of_one_dynamic():
        compiled = _inductor.compile_fx(module, inputs, config_patches=patches)
    return finished(_inductor.with_resolved_gradients(compiled, inputs))


def _before_the_users_pass(fusion: Fusion, patches: dict[str, Any]) -> Fusion:
    """A user's pass expects to see the graph before we do, so with one nothing may fuse earlier."""
    return dataclasses.replace(fusion, patterns=()) if _passes(patches, _PRE_PASS) else fusion


def with_fusion(patches: dict[str, Any], fusion: Fusion, is_inference: bool) -> dict[str, Any]:
    before = _passes(patches, _PRE_PASS)
    ours: dict[str, Any] = {_PRE_PASS: PostGradPass(fusion, before)}
    if _inductor.setting(patches, "freezing") and is_inference and not before:
        # Freezing hands the products to oneDNN and MKL before any later pass could see them.
        ours = {"joint_custom_post_pass": PostGradPass(fusion, _passes(patches, "joint_custom_post_pass"))}
    at_split = _before_the_users_pass(fusion, patches)
    ours["custom_partitioner_fn"] = Partitioner(at_split, _inductor.setting(patches, "custom_partitioner_fn"))
    if at_split.has_own_kernels:
        ours[_JOINT_PASS] = WrittenAttentionPass(fusion, _passes(patches, _JOINT_PASS))
    if fusion.always:
        patches = {"shape_padding": False} | patches  # padding puts a slice between product and epilogue
    return patches | ours


def _passes(patches: dict[str, Any], name: str) -> list[Callable[[Graph], None]]:
    """The user's own, of which Inductor takes none, one or a list."""
    given = _inductor.setting(patches, name) or []
    return list(given) if isinstance(given, list | tuple) else [given]
