"""The language's names, for a function that `@attn.kernel` compiles.

They give an editor the signatures, and do nothing in Python. `range`, `reversed` and `print` are
Python's own. docs/language.md is the reference.
"""

# mypy: disable-error-code="empty-body"

import math
from collections.abc import Iterable
from typing import Any, Protocol

from ._core.errors import Error
from ._core.symbols import Parameter, Size, Symbol, builtin

# A matrix on the chip, a scalar, or a range, which stands for the column of its positions.
Tile = Any

# A type annotates an argument, as in `f16[N, D]`, and casts, as in `f16(tile)`.
f16: Any = Symbol("f16")
bf16: Any = Symbol("bf16")
f32: Any = Symbol("f32")
e4m3: Any = Symbol("e4m3")
e5m2: Any = Symbol("e5m2")
bool: Any = Symbol("bool")
i8: Any = Symbol("i8")
u8: Any = Symbol("u8")
i32: Any = Symbol("i32")
i64: Any = Symbol("i64")
u32: Any = Symbol("u32")

inf, pi, ln2, log2e = math.inf, math.pi, math.log(2), math.log2(math.e)


def _declare(symbols: list[Symbol]) -> Any:
    for symbol in symbols:
        if not (symbol.name.isidentifier() and symbol.name.isascii()):
            raise Error(f"{symbol.name!r} is not a name")
    return symbols[0] if len(symbols) == 1 else tuple(symbols)


def sizes(names: str) -> Any:
    """Declares run-time sizes for shapes: `B, H, N = sizes("B H N")`."""
    if not isinstance(names, str):
        raise Error(f"sizes() takes names in one string, such as 'B H N', not {names!r}")
    return _declare([Size(name) for name in names.replace(",", " ").split()])


def parameters(**defaults: object) -> Any:
    """Declares compile-time parameters: `T, D = parameters(T=f16, D=128)`.

    A default is a number, a truth value, a type, source text such as "D // 2", or None for none.
    """
    return _declare([Parameter(name, default) for name, default in defaults.items()])


class Softmax(Protocol):
    """The running state of a softmax: for each row, a reference and the sum of the weights."""

    def step(self, scores: Tile, /, *accumulators: Tile) -> Any:
        """The weights `exp(scores - reference)`, then each accumulator at the new reference."""

    def normalize(self, accumulator: Tile, /) -> Tile:
        """The accumulator divided by the row sums. A row with no visible score gives 0."""

    def lse(self) -> Tile:
        """The log-sum-exp of each row, as a natural logarithm."""


@builtin
def parallel(*loops: Any) -> Iterable[Any]:
    """Independent iterations over counts, `range()` and `tiles()`, which run in any order."""


@builtin
def tiles(
    start: Any, stop: Any = ..., /, *, size: int = ..., aligned: Any = False, divides: int = ...
) -> Any:
    """Cuts an interval into ranges, whose size the compiler picks unless `size` pins it.

    With `aligned`, cuts fall on multiples of the size. With `divides`, the size divides that.
    """


@builtin
def tile(start: Any, stop: Any, /, *, size: int) -> Tile:
    """One range of at most `size` positions, from `start` and below `stop`."""


@builtin
def split(loop: Any, /, *, size: int = 0) -> Iterable[Any]:
    """Spreads a sequential loop over the GPU. `size` fixes the positions in each part."""


@builtin
def arange(size: int, /) -> Tile:
    """The range from 0 to a constant."""


@builtin
def paged(cache: Any, table: Any, /, *, size: int = ...) -> Any:
    """A view of pages by sequence and token, through a table that lists each sequence's pages."""


@builtin
def zeros(rows: Any, cols: Any, /) -> Tile:
    """An f32 tile of zeros. Each side is a range or a constant."""


@builtin
def full(rows: Any, cols: Any, value: Any, /) -> Tile:
    """An f32 tile of one value. Each side is a range or a constant."""


@builtin
def online_softmax(rows: Any, /) -> Softmax:
    """Starts a softmax over scores that come block by block."""


@builtin
def dot(a: Tile, b: Tile, /, *, fast_accumulation: Any = False) -> Tile:
    """The matrix product of two tiles of one float type, summed in f32."""


@builtin
def solve_unit_lower(a: Tile, b: Tile, /) -> Tile:
    """The `x` for which `x + L @ x = b`, where `L` is the part of `a` below its diagonal."""


@builtin
def concat(*parts: Tile, axis: int) -> Tile:
    """Joins tiles along an axis of fixed size."""


@builtin
def gather(tile: Tile, index: Tile, /, *, axis: int) -> Tile:
    """For each index, that element of the same row or column, or 0 if there is none."""


@builtin
def where(condition: Tile, a: Tile, b: Tile, /) -> Tile:
    """`a` where the condition holds, and otherwise `b`."""


@builtin
def clamp(x: Tile, /, min: Tile = None, max: Tile = None) -> Tile:
    """`x`, limited to the bounds that are given."""


@builtin
def maximum(a: Tile, b: Tile, /) -> Tile:
    """The larger of each pair of elements. It propagates NaN."""


@builtin
def minimum(a: Tile, b: Tile, /) -> Tile:
    """The smaller of each pair of elements. It propagates NaN."""


@builtin
def stop_gradient(x: Tile, /) -> Tile:
    """The value of `x`, through which no gradient flows."""


@builtin
def sum(tile: Tile, /, axis: int) -> Tile:
    """The sum along an axis, in f32. That axis remains, with size 1."""


@builtin
def prod(tile: Tile, /, axis: int) -> Tile:
    """The product along an axis, in f32. That axis remains, with size 1."""


@builtin
def max(tile: Tile, /, *, axis: int) -> Tile:
    """The maximum along an axis, in f32. That axis remains, with size 1."""


@builtin
def min(tile: Tile, /, *, axis: int) -> Tile:
    """The minimum along an axis, in f32. That axis remains, with size 1."""


@builtin
def argmax(tile: Tile, /, axis: int) -> Tile:
    """The first position of the maximum along an axis."""


@builtin
def argmin(tile: Tile, /, axis: int) -> Tile:
    """The first position of the minimum along an axis."""


@builtin
def any(tile: Tile, /, axis: int = ...) -> Tile:
    """Whether some element along an axis is true. Without an axis, it gives a scalar."""


@builtin
def all(tile: Tile, /, axis: int = ...) -> Tile:
    """Whether every element along an axis is true. Without an axis, it gives a scalar."""


@builtin
def cumsum(tile: Tile, /, *, axis: int, reverse: Any = False) -> Tile:
    """The inclusive running sum along an axis, within the tile."""


@builtin
def cumprod(tile: Tile, /, *, axis: int, reverse: Any = False) -> Tile:
    """The inclusive running product along an axis, within the tile."""


@builtin
def cummax(tile: Tile, /, *, axis: int, reverse: Any = False) -> Tile:
    """The inclusive running maximum along an axis, within the tile."""


@builtin
def cummin(tile: Tile, /, *, axis: int, reverse: Any = False) -> Tile:
    """The inclusive running minimum along an axis, within the tile."""


@builtin
def abs(x: Tile, /) -> Tile:
    """The absolute value of each element."""


@builtin
def exp(x: Tile, /) -> Tile:
    """e to the power of each element."""


@builtin
def exp2(x: Tile, /) -> Tile:
    """2 to the power of each element."""


@builtin
def log(x: Tile, /) -> Tile:
    """The natural logarithm of each element."""


@builtin
def log2(x: Tile, /) -> Tile:
    """The logarithm to base 2 of each element."""


@builtin
def log1p(x: Tile, /) -> Tile:
    """`log(1 + x)`, which stays accurate for small `x`."""


@builtin
def sin(x: Tile, /) -> Tile:
    """The sine of each element, in radians."""


@builtin
def cos(x: Tile, /) -> Tile:
    """The cosine of each element, in radians."""


@builtin
def erf(x: Tile, /) -> Tile:
    """The error function of each element."""


@builtin
def tanh(x: Tile, /) -> Tile:
    """The hyperbolic tangent of each element."""


@builtin
def sigmoid(x: Tile, /) -> Tile:
    """`1 / (1 + exp(-x))`."""


@builtin
def silu(x: Tile, /) -> Tile:
    """`x * sigmoid(x)`."""


@builtin
def softplus(x: Tile, /) -> Tile:
    """`log(1 + exp(x))`, which does not overflow for large `x`."""


@builtin
def sqrt(x: Tile, /) -> Tile:
    """The square root of each element."""


@builtin
def rsqrt(x: Tile, /) -> Tile:
    """`1 / sqrt(x)`."""


@builtin
def floor(x: Tile, /) -> Tile:
    """Each element, rounded down."""


@builtin
def ceil(x: Tile, /) -> Tile:
    """Each element, rounded up."""


@builtin
def round(x: Tile, /) -> Tile:
    """Each element, rounded to the nearest whole number, and halves to even."""
