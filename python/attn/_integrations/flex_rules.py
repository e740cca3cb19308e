"""ATen's elementwise operators in the language."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .flex_symbols import SCORE, Symbol, get_kind, refuse

Rule = Callable[..., Symbol]


def _scaled(x: Symbol, alpha: Symbol | None) -> Symbol:
    if alpha is None or alpha.value == 1:
        return x
    return x & alpha if x.kind is bool else x * alpha


def _add(x: Symbol, y: Symbol, alpha: Symbol | None = None) -> Symbol:
    return x | _scaled(y, alpha) if x.kind is bool else x + _scaled(y, alpha)


def _maximum(x: Symbol, y: Any) -> Symbol:
    return x | y if x.kind is bool else x.extreme("maximum", y)


def _minimum(x: Symbol, y: Any) -> Symbol:
    return x & y if x.kind is bool else x.extreme("minimum", y)


def _clamp(x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _floor(x: Symbol) -> Symbol:
    return x.apply("floor") if x.kind is float else x


def _ceil(x: Symbol) -> Symbol:
    return x.apply("ceil") if x.kind is float else x


def _trunc(x: Symbol) -> Symbol:
    return (x < 0).choose(_ceil(x), _floor(x)) if x.kind is float else x


def _round(x: Symbol, decimals: int = 0) -> Symbol:
    if x.kind is not float:
        return x
    unit = 10.0 ** abs(decimals)
    if decimals:
        return _round(x * unit) / unit if decimals > 0 else _round(x / unit) * unit
    return x.apply("round")


def _floor_divide(x: Symbol, y: Symbol) -> Symbol:
    """The language gives 0 for a divisor of 0, here and in a remainder."""
    if x.kind is int or y.value:
        return x // y
    return y.equals(0).choose(x / y, x // y)


def _remainder(x: Symbol, y: Symbol) -> Symbol:
    if x.kind is int or (y.value and math.isfinite(y.value)):
        return x % y
    return y.equals(0).choose(math.nan, x % y)


def _div(x: Symbol, y: Symbol, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    if x.kind is float:
        return _trunc(x / y) if rounding_mode else x / y
    if min(x.bounds[0], y.bounds[0]) >= 0:
        return x // y
    return (((x < 0) ^ (y < 0)) & (x % y).differs(0)).choose(x // y + 1, x // y)


def _fmod(x: Symbol, y: Symbol) -> Symbol:
    if x.kind is int:
        return x % y if min(x.bounds[0], y.bounds[0]) >= 0 else x - _div(x, y, "trunc") * y
    size = _remainder(abs(x), abs(y) if y.value is None else y.alike(abs(y.value)))
    return (x < 0).choose(-size, size)


def _pow(x: Symbol, y: Symbol) -> Symbol:
    if x.kind is float:
        return x.lines.emit(f"({x.text}) ** {y.text}", float, [x, y])
    x, y = x.as_kind(int), y.as_kind(int)
    if x.value == 2:
        return x.alike(1) << y
    # By squaring, since floats would round.
    result, square = x.alike(1), x
    for bit in range(max(y.bounds[1], 0).bit_length()):
        if y.value is None:
            result = (y & 2**bit).differs(0).choose(result * square, result)
        elif y.value >> bit & 1:
            result = square if result.value == 1 else result * square
        square = square * square
    if y.bounds[0] >= 0:
        return result
    inverse = abs(x).equals(1).choose((y & 1).equals(1).choose(x, 1), 0)
    return (y < 0).choose(inverse, result)


def _expm1(x: Symbol) -> Symbol:
    series = x + x * x * (0.5 + x * (1 / 6 + x * (1 / 24)))
    return (abs(x) < 0.1).choose(series, x.apply("exp") - 1)


def _softplus(x: Symbol, beta: Symbol | float = 1.0, threshold: Any = 20.0) -> Symbol:
    # The side that is not taken stays finite, or its gradient would be NaN.
    y: Symbol = x * beta
    is_linear: Symbol = y > threshold
    return is_linear.choose(x, is_linear.choose(0, y).apply("exp").apply("log1p") / beta)


def _elu(
    x: Symbol, alpha: Any = 1.0, scale: Symbol | float = 1.0, input_scale: Any = 1.0
) -> Symbol:
    return (x > 0).choose(x, _expm1((x > 0).choose(0, x) * input_scale) * alpha) * scale


def _gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return x * (1.5957691216057308 * (x + 0.044715 * x * x * x)).apply("sigmoid")
    return 0.5 * x * (1 + (x * 0.7071067811865476).apply("erf"))


def _sign(x: Symbol) -> Symbol:
    return x if x.kind is bool else (x > 0).as_kind(x.kind) - (x < 0).as_kind(x.kind)


_COMPARISONS: dict[str, Rule] = {
    "eq": Symbol.equals,
    "ne": Symbol.differs,
    "lt": Symbol.__lt__,
    "le": Symbol.__le__,
    "gt": Symbol.__gt__,
    "ge": Symbol.__ge__,
    "isnan": lambda x: x.differs(x),
}
# These give one of their operands, or its negative, so nothing is rounded.
_CHOICES: dict[str, Rule] = {
    "abs": abs,
    "clamp": _clamp,
    "clamp_max": _minimum,
    "clamp_min": _maximum,
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "maximum": _maximum,
    "minimum": _minimum,
    "neg": Symbol.__neg__,
    "relu": lambda x: (x <= 0).choose(0, x),
    "where": Symbol.choose,
}
_FUNCTIONS = "cos erf exp exp2 log log1p log2 rsqrt sigmoid sin sqrt tanh"
RULES: dict[str, Rule] = {
    **_COMPARISONS,
    **_CHOICES,
    **{name: functools.partial(Symbol.apply, function=name) for name in _FUNCTIONS.split()},
    **dict.fromkeys(["bitwise_and", "logical_and"], Symbol.__and__),
    **dict.fromkeys(["bitwise_or", "logical_or"], lambda x, y: x | y),
    **dict.fromkeys(["bitwise_xor", "logical_xor"], Symbol.__xor__),
    **dict.fromkeys(["bitwise_not", "logical_not"], Symbol.__invert__),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], Symbol.__lshift__),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], Symbol.__rshift__),
    **dict.fromkeys(["sign", "sgn"], _sign),
    "add": _add,
    "ceil": _ceil,
    "div": _div,
    "elu": _elu,
    "expm1": _expm1,
    "floor": _floor,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "gelu": _gelu,
    "leaky_relu": lambda x, slope=0.01: (x > 0).choose(x, x * slope),
    "log10": lambda x: x.apply("log") * 0.4342944819032518,
    "mul": lambda x, y: x & y if x.kind is bool else x * y,
    "pow": _pow,
    "reciprocal": lambda x: 1 / x,
    "remainder": _remainder,
    "round": _round,
    "rsub": lambda x, y, alpha=None: y - _scaled(x, alpha),
    "silu": lambda x: x * x.apply("sigmoid"),
    "softplus": _softplus,
    "sub": lambda x, y, alpha=None: x - _scaled(y, alpha),
    "trunc": _trunc,
}
# These keep a relative error small, so f32 can stand in for float64.
_STEADY = {*_CHOICES, "div", "erf", "exp", "exp2", "isnan", "mul", "reciprocal", "rsqrt"}
_STEADY |= {"sigmoid", "sqrt", "tanh"}
_FLOAT64 = (
    "computes in f32, which cannot stand in for float64 in '{}'; "
    "convert with .float() where that keeps enough bits"
)


def cast(x: Symbol, dtype: torch.dtype) -> Symbol:
    if x.is_rough and not dtype.is_floating_point:
        refuse(_FLOAT64.format("to"))
    return x.cast(dtype)


def _check_float64(name: str, operands: Sequence[Symbol], options: Mapping[str, Any]) -> None:
    if name in _STEADY and not options.get("rounding_mode"):
        return
    # No more can cancel against a score than f32 has left of it anyway.
    if name in ("add", "sub", "rsub") and any(x.uses & SCORE and not x.is_rough for x in operands):
        return
    literals = [x.value for x in operands if x.value is not None]
    is_exact = all(torch.tensor(x, dtype=torch.float32).item() == x for x in literals)
    if name not in _COMPARISONS or not is_exact or any(x.is_rough for x in operands):
        refuse(_FLOAT64.format(name))


def get_operand_type(name: str, inputs: Sequence[Any], result: torch.dtype) -> torch.dtype:
    """The type to which PyTorch converts an operator's operands."""
    if name not in _COMPARISONS:
        return result
    return torch.result_type(*inputs) if len(inputs) > 1 else inputs[0].dtype


def convert_operand(name: str, x: Symbol, given: Any, dtype: torch.dtype) -> Symbol:
    """`given` is the tensor or the number that `x` comes from."""
    own = getattr(given, "dtype", None)
    if own == dtype:
        return x
    # Arithmetic on 16 bits runs in f32, where Python's numbers are not rounded.
    if own is None and get_kind(dtype) is float and name not in _CHOICES | _COMPARISONS:
        return x.as_kind(float)
    return cast(x, dtype)


def compute(name: str, dtype: torch.dtype, *operands: Any, **options: Any) -> Symbol:
    """Applies a rule to operands of `dtype`, and rounds or wraps the result as PyTorch does."""
    symbols = [x for x in operands if isinstance(x, Symbol)]
    if dtype == torch.float64:
        _check_float64(name, symbols, options)
    result = RULES[name](*operands, **options)
    if result.kind is not float:
        return result if result.kind is bool else result.cast(dtype)
    if dtype == torch.float64:
        return replace(result, is_rough=name not in _CHOICES or any(x.is_rough for x in symbols))
    if name in ("mul", "div") and any(x.is_wide for x in symbols):
        return replace(result, is_wide=True)
    return result if name in _CHOICES else result.cast(dtype)
