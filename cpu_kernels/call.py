"""The structs of source/call.h."""

import ctypes


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Layout(ctypes.Structure):
    _fields_ = _integers("row_stride column_stride batch_stride group_rows streamed_bytes")


class Further(ctypes.Structure):
    _fields_ = _integers("left depth is_fp32")


class Plan(ctypes.Structure):
    _fields_ = (
        *_integers("batch height columns depth products method block_rows block_columns block_depth"),
        *_integers("piece_columns threads tensors gather row_ends depth_ends groups further_count"),
        ("further", ctypes.POINTER(Further)),
        ("layouts", ctypes.POINTER(Layout)),
        ("finish", ctypes.c_void_p),
        ("parallel_for", ctypes.c_void_p),
    )
