"""The arguments that a program is run on: those it stores, or one .npy file for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from fusepass._compat._torch import pytree, size_hint
from fusepass.cli.console import Problem, first_line, progress
from fusepass.cli.files.arrays import read_array
from fusepass.engine.nodes import is_tensor, val
from fusepass.testing.runs import Runner


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # flat and in the graph's order, without those that export made constants


def read_inputs(program: ExportedProgram, paths: Sequence[Path] | None) -> Inputs:
    """With no paths, the stored example inputs."""
    specs, names = _specs(program), input_names(program)
    if paths is None:
        if program.example_inputs is None:
            raise Problem(f"the program stores no example inputs; pass --inputs for {', '.join(names)}")
        values = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
    elif len(paths) != len(names):
        raise Problem(f"expected one .npy file for each of {', '.join(names)}, and got {len(paths)}")
    else:
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        given = {name: _read(path, val(nodes[name])) for name, path in zip(names, paths, strict=True)}
        values = [spec.value if isinstance(spec, ConstantArgument) else given[spec.name] for spec in specs]
    args, kwargs = pytree.tree_unflatten(values, program.call_spec.in_spec)
    named = {spec.name: value for spec, value in zip(specs, values, strict=True) if spec.name in names}
    return Inputs(args, kwargs, named)


def input_names(program: ExportedProgram) -> list[str]:
    return [spec.name for spec in _specs(program) if not isinstance(spec, ConstantArgument)]


def _specs(program: ExportedProgram) -> list[Any]:
    return [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]


def _read(path: Path, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return read_array(path, torch.int64, torch.device("cpu")).tolist()  # a dynamic int
    x = _laid_out_as(example, read_array(path, example.dtype, example.device))
    return x.requires_grad_(example.requires_grad)


def _laid_out_as(example: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The program's views may hold only for the order that its example's dimensions had in memory."""
    strides = [size_hint(each) or 0 for each in example.stride()] if example.layout == torch.strided else [0]
    if len(strides) != x.dim() or not all(strides):
        return x
    order = sorted(range(x.dim()), key=lambda dim: -strides[dim])
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def device_of(program: ExportedProgram) -> torch.device:
    devices = (val(node).device for node in program.graph.nodes if is_tensor(node))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def outputs_of(program: ExportedProgram, inputs: Inputs) -> dict[str, torch.Tensor]:
    """From one seeded run that changes neither the inputs nor the buffers, under the names `verify` uses."""
    module = program.module()
    results = Runner(module, inputs.args, inputs.kwargs, backward=False).run(module)
    return {name: value for name, value in results.items() if name.startswith("output")}


def eager_outputs(
    unfused: ExportedProgram, inputs: Inputs, name: str = "the program"
) -> dict[str, torch.Tensor]:
    """What fails here is no fault of fusion."""
    if device_of(unfused).type == "meta":
        raise Problem(f"{name} is on the meta device, where it has no values to compute with")
    try:
        with progress("running unfused"):
            return outputs_of(unfused, inputs)
    except Exception as error:  # guards and ops raise all kinds
        raise Problem(f"{name} does not run on these inputs: {first_line(error)}") from error
