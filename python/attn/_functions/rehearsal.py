"""Stand-ins for tensors, on which a function only notes the kernels that it would launch."""

import dataclasses
import functools
from typing import Any, NoReturn, cast

from .._core import native, tensors
from .._core.errors import Error
from .._core.program import Call
from .._core.tensors import FRAMEWORK_NAMES


@dataclasses.dataclass
class Rehearsal:
    target: str
    is_latent: bool
    calls: list[Call] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Shape:
    """As much of a tensor as the functions look at."""

    rehearsal: Rehearsal
    type: str
    shape: tuple[int, ...]

    dtype = property(lambda self: FRAMEWORK_NAMES[self.type])
    itemsize = property(lambda self: native.BYTES[self.type])
    ndim = property(lambda self: len(self.shape))
    __dlpack__ = None

    def reshape(self, *shape: int) -> "Shape":
        return dataclasses.replace(self, shape=shape)

    def swapaxes(self, first: int, second: int) -> "Shape":
        order = {first: second, second: first}
        return self.reshape(*[self.shape[order.get(i, i)] for i in range(len(self.shape))])

    def __getitem__(self, index: int | None) -> "Shape":
        return self.reshape(*((1, *self.shape) if index is None else self.shape[1:]))


def _refuse(*arguments: object) -> NoReturn:
    raise Error("a shape holds no values")


class _Shapes(tensors.Framework):
    tensor_type = Shape
    get_address = get_layout = make_allocator = convert = to_host = cast(Any, _refuse)

    def call(self, call: Call) -> list[Any] | None:
        first = call.values[0] if call.values else None
        if not isinstance(first, Shape):
            return None
        first.rehearsal.calls.append(dataclasses.replace(call, settings=dict(call.settings)))
        return [first] * len(call.program.signature.outputs)

    def get_target(self, tensor: Shape) -> str:
        return tensor.rehearsal.target

    def start_alike(self, first: Shape, second: Shape) -> bool:
        return first.rehearsal.is_latent


@functools.cache
def add_framework() -> None:
    tensors.frameworks.append(_Shapes())
