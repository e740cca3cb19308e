"""NumPy's arrays."""

from collections.abc import Callable, Sequence

import numpy

from .._core import tensors
from .._core.errors import Error
from .._core.tensors import ALIGNMENT, FRAMEWORK_NAMES, Layout, Tensor


class NumPy(tensors.Framework):
    tensor_type = numpy.ndarray
    module = numpy

    def get_address(self, tensor: Tensor) -> int:
        return int(tensor.ctypes.data)

    def get_layout(self, name: str, tensor: Tensor) -> Layout:
        if hasattr(tensor, "mask"):
            raise Error(f"'{name}' is a masked array; fill it first")
        return Layout(
            tensors.get_type(name, tensor),
            tensor.itemsize,
            tensor.shape,
            tensor.strides,
            self.get_address(tensor) % ALIGNMENT,
            "cpu",
            tensor.flags.writeable,
        )

    def convert(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(FRAMEWORK_NAMES[dtype])

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def make_allocator(
        self, like: Tensor, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Tensor]:
        try:
            element = numpy.dtype(FRAMEWORK_NAMES[dtype])
        except TypeError:
            raise Error(f"an output holds {dtype}, which NumPy lacks; pass tensors") from None
        count = max(size * stride for size, stride in zip(shape, strides, strict=True))
        steps = [stride * element.itemsize for stride in strides]
        return lambda: numpy.ndarray(shape, element, numpy.empty(count, element), strides=steps)


tensors.frameworks.append(NumPy())
