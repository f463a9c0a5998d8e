"""The private torch names that launching needs. Their public forms cost microseconds on every call."""

import torch


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


# Takes a shape and strides, as exact tuples, and a dtype. It allocates on the current card.
empty_on_card = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
