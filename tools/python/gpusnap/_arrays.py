"""Finds the bytes that an array covers, without importing its library."""

import math
from collections.abc import Sequence
from typing import Any


def extent_of(array: Any) -> tuple[int, int]:
    """Its lowest address, and its size. Refuses a view that has others' bytes between its own."""
    # PyTorch comes first: its interface refuses some types, and tensors that need gradients.
    if hasattr(array, "data_ptr") and hasattr(array, "element_size"):
        if not array.is_cuda:
            raise ValueError("the tensor is not on a GPU")
        item_size = array.element_size()
        strides = [stride * item_size for stride in array.stride()]
        return _dense_extent(array.data_ptr(), item_size, array.shape, strides)

    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(
            f"cannot discard a {type(array).__name__}: give an array that is on a GPU, or an "
            "address and a size"
        )
    address, read_only = interface["data"]
    if read_only:
        raise ValueError("the array is read-only")
    item_size = int(interface["typestr"][2:].partition("[")[0])  # such as "<f4" or "<M8[ns]"
    if interface.get("strides") is None:
        return address, item_size * math.prod(interface["shape"])
    return _dense_extent(address, item_size, interface["shape"], interface["strides"])


def _dense_extent(
    address: int, item_size: int, shape: Sequence[int], strides: Sequence[int]
) -> tuple[int, int]:
    """Axes may be in any order, reversed or broadcast."""
    if 0 in shape:
        return address, 0
    size = item_size
    for stride, length in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        if abs(stride) > size and length > 1:
            raise ValueError(
                "the view has gaps, which hold other data; discard the whole array, or zero the "
                "view with its own library"
            )
        size += abs(stride) * (length - 1)
        address += min(stride, 0) * (length - 1)
    return address, size
