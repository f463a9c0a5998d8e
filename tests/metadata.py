"""Checks a graph's metadata against what its nodes really compute."""

import torch


def layout(x):
    """Strides of dimensions of size 1, and of empty tensors, mean nothing."""
    if x.layout != torch.strided:
        return x.dtype, x.shape, x.layout
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]
    return x.dtype, x.shape, x.layout, strides


def wrong_metadata(module, args):
    """The nodes whose `meta["val"]` has another shape, dtype, strides or layout than their value."""
    wrong = []

    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if node.op == "call_function":
                pairs = zip(
                    *(torch.utils._pytree.tree_leaves(x) for x in (result, node.meta.get("val"))), strict=True
                )
                wrong.extend(node.name for x, val in pairs if torch.is_tensor(x) and layout(x) != layout(val))
            return result

    with torch.no_grad():
        Checker(module).run(*args, enable_io_processing=False)
    return wrong
