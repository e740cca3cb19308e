"""Marks the functions whose calls a framework may repeat without running their Python again."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from . import native
from .binary import Binary
from .devices import Device
from .tensors import frameworks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Launched(NamedTuple):
    binary: Binary
    device: Device
    packed: bytes
    # Each argument's tensor or boxed scalar. Those after the given ones were allocated.
    held: list[Any]
    given: int

    def get_name(self, position: int) -> str:
        name = native.ARGUMENT.unpack_from(self.packed, position * native.ARGUMENT.size)[0]
        return ctypes.string_at(name).decode()


class _Witness(threading.local):
    # While a call is being recorded, its launches, and None for each read of a tensor by the host.
    launches: list[Launched | None] | None = None


witness = _Witness()


def forbid_shortcut() -> None:
    """For a call that reads a tensor's values on the host: a repeat would keep the old ones."""
    if witness.launches is not None:
        witness.launches.append(None)


def with_shortcut(
    grows: bool = False,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """For a function whose launch follows from its arguments' layouts and numbers alone.

    With `grows`, it must not follow from the number of keys, but for what the kernel checks.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*inputs: Arguments.args, **named: Arguments.kwargs) -> Result:
            if not frameworks:
                return function(*inputs, **named)
            result: Result = frameworks[0].repeat(function, grows, inputs, named)
            return result

        return call

    return decorate
