"""What the language's names are in Python, where they only stand for themselves."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from .errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Symbol:
    """Python evaluates a kernel's annotations and defaults, so a symbol takes any operator."""

    name: str

    def __repr__(self) -> str:
        return self.name

    def _combine(self, *others: object) -> "Symbol":
        return Symbol("<an expression>")

    __getitem__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _combine
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _combine
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _combine
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _combine
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _combine
    __iter__ = None

    def __call__(self, *arguments: object) -> Any:
        return self._combine()

    def __float__(self) -> float:
        """For `math.sqrt(D)` in a default, whose value in Python is never used."""
        return 1.0


@dataclasses.dataclass(frozen=True, repr=False)
class Size(Symbol):
    pass


@dataclasses.dataclass(frozen=True, repr=False)
class Parameter(Symbol):
    default: object = None
    # A default may use the parameters that were declared before it.
    order: int = dataclasses.field(default_factory=itertools.count().__next__, compare=False)


def builtin(stub: Function) -> Function:
    @functools.wraps(stub)
    def call(*arguments: object, **named: object) -> Any:
        if not any(isinstance(each, Symbol) for each in arguments):
            raise Error(f"{stub.__name__}() works only in a function that @attn.kernel compiles")
        return Symbol("<an expression>")

    vars(call)["attn_builtin"] = Symbol(stub.__name__)
    return call  # type: ignore[return-value]
