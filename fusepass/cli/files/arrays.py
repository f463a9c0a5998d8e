"""Tensors as .npy files, which any runtime can read."""

from pathlib import Path

import numpy as np
import torch

from fusepass.cli.console import Problem, first_line
from fusepass.epilogue.dtypes import dtype_name

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def write_array(tensor: torch.Tensor, path: Path) -> None:
    if tensor.layout != torch.strided:
        raise Problem(f"{path.name} would be a {tensor.layout} tensor, and .npy files are dense")
    # NumPy has no bfloat16 or float8. Each of their values is exactly a float32.
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    np.save(path, tensor.contiguous().numpy(force=True))


def read_array(path: Path, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Contiguous, whatever the file's order of dimensions and bytes."""
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
    except Exception as error:  # a damaged header can make NumPy raise anything
        raise Problem(f"cannot read {path} as a .npy file: {first_line(error)}") from error
    if not _fits(tensor, dtype):
        raise Problem(f"{path} holds {dtype_name(tensor.dtype)}, and the program has {dtype_name(dtype)}")
    rounded = tensor.to(dtype)
    # float8 has no `isfinite`.
    lost = tensor.isfinite() & ~(rounded.float() if dtype.itemsize == 1 else rounded).isfinite()
    if lost.any():
        raise Problem(
            f"{path} holds {array[lost.numpy()][0]}, too large for the program's {dtype_name(dtype)}"
        )
    return rounded.to(device)


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Floats may round, as NumPy's default float64 must. Any other change of value is a mistake."""
    may_round = dtype.is_floating_point or dtype.is_complex
    return torch.can_cast(tensor.dtype, dtype) and (
        may_round or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
    )
