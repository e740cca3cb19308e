"""Kernels that are written as Python functions."""

import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from .capture import Capture, read_outer_locals
from .errors import CompileError, Error
from .kernel import Kernel, PathLike, Schedule, open_text
from .tensors import frameworks

# By number, since torch.compile passes only plain values to a function that it does not trace.
_kernels = weakref.WeakValueDictionary[int, "_Decorated"]()
_numbers = itertools.count()


class _Decorated(Kernel):
    def __init__(self, function: FunctionType, options: tuple[Any, ...]) -> None:
        self._function, self._options = function, options
        self._outer = read_outer_locals(function, sys._getframe())
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        self._capture()
        self._number = next(_numbers)
        _kernels[self._number] = self

    def _capture(self) -> None:
        capture = Capture(self._function, self._outer)
        opened = open_text("<python>", capture.text, capture.files, None, *self._options)
        super().__init__(opened._program, opened._deterministic)
        self._references, self._problem = capture.references, capture.problem

    @property
    def signature(self) -> str:
        """Without the lines and spaces that keep each argument in its place."""
        text = " ".join(re.sub(r"(?m)^#line .*", "", super().signature).split())
        return re.sub(r"(?<=[(]) ", "", re.sub(r"(?<![=<>! ])= ", " = ", text))

    def __deepcopy__(self, memo: object) -> "_Decorated":
        """As for a function, whose copy goes on reading the same names."""
        return self

    def _is_stale(self) -> bool:
        for reference, old in self._references:
            new = reference.read()
            if new is not old and (type(new) is not type(old) or new != old):
                return True
        return False

    def _refresh(self) -> None:
        _update(self._number)
        # Reading the names makes a compiled graph depend on them.
        if frameworks and frameworks[0].is_compiling():
            self._is_stale()


def _update(number: int) -> None:
    kernel = _kernels[number]
    if kernel._is_stale():
        kernel._capture()
    if kernel._problem:
        raise CompileError(str(kernel._problem))


# torch.compile must call this, and not trace it.
vars(_update)["_dynamo_marked_constant"] = True


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    schedule: Schedule = None,
    tuning: PathLike | None = None,
    deterministic: bool | None = None,
    arch: str | None = None,
    **parameters: object,
) -> Any:
    """Makes a kernel of a function, whose outputs are its arguments after the `*`.

    It may use `attn.language`, and the functions, numbers and types around it, with the values
    that they have at each call. The keywords are those of `attn.load`.
    """
    options = schedule, tuning, deterministic, arch, parameters
    if function is None:
        return functools.partial(_decorate, options=options)
    return _decorate(function, options)


def _decorate(function: object, options: tuple[Any, ...]) -> Kernel:
    if not isinstance(function, FunctionType):
        raise Error(f"@attn.kernel takes a function, not {type(function).__name__}")
    return _Decorated(function, options)
