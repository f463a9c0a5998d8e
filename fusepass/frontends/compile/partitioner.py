"""Splits a training step into its forward and backward graphs, and fuses both."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusepass._compat import _inductor
from fusepass.frontends.compile import overwritten_inputs
from fusepass.frontends.compile.fusion import Fusion
from fusepass.frontends.compile.links import Links
from fusepass.frontends.compile.narrowed_weights import save_weights_uncast
from fusepass.frontends.compile.precompile import precompile
from fusepass.frontends.compile.recomputed_steps import keep_recomputed_steps
from fusepass.frontends.compile.saved_int8 import save_sums_as_floats, save_weights_in_int8
from fusepass.frontends.compile.saved_tensors import trim_saved_tensors
from fusepass.frontends.compile.scaled_results import scale_after_products
from fusepass.frontends.compile.tied_embeddings import add_rows_in_place


class Partitioner(_inductor.CustomPartitionerFn):
    """Fuses as soon as the graph is split, while both halves are at hand to agree on what is saved."""

    def __init__(self, fusion: Fusion, other: Callable[..., Any] | None = None) -> None:
        self.fusion, self.other = fusion, other

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        overwritten_inputs.keep_readers_of_overwritten_inputs(gm.graph)
        overwritten_inputs.drop_needless_snapshots(gm.graph, kwargs["num_fwd_outputs"])
        by_eager = overwritten_inputs.saved_by_eager(gm.graph)
        forward, backward = (self.other or _inductor.min_cut_rematerialization_partition)(
            gm, joint_inputs, **kwargs
        )
        keep_recomputed_steps(forward.graph, backward.graph)
        links = Links(forward.graph, backward.graph, kwargs["num_fwd_outputs"])
        if self.fusion.patterns:
            save_weights_in_int8(links)
            save_sums_as_floats(links)
        self.fusion.run(forward.graph)
        self.fusion.run(backward.graph)
        trim_saved_tensors(backward.graph, links)
        scale_after_products(backward.graph)
        if self.fusion.has_own_kernels:
            add_rows_in_place(backward.graph)
            with self.fusion.deciding():
                save_weights_uncast(links)
        overwritten_inputs.guard_saved_tensors(links, by_eager)
        if self.fusion.generates_code:
            precompile(forward.graph, backward.graph)
        for module in forward, backward:
            module.recompile()
        return forward, backward

    def uuid(self) -> str | None:
        return self.fusion.uuid([self.other] if self.other else [])
