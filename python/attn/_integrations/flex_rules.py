"""PyTorch's elementwise functions in the language, by name."""

from collections.abc import Callable
from typing import Any

# The operands' kind, the result's kind, and the text. "any" keeps a bool, and "number" does not.
SPELLED = {
    "add": ("number", None, "{} + {}"),
    "sub": ("number", None, "{} - {}"),
    "mul": ("number", None, "{} * {}"),
    "true_divide": ("float", None, "{} / {}"),
    "floor_divide": ("number", None, "{} // {}"),
    "remainder": ("number", None, "{} % {}"),
    "power": ("float", None, "({}) ** {}"),
    "neg": ("number", None, "-({})"),
    "abs": ("number", None, "abs({})"),
    "maximum": ("number", None, "maximum({}, {})"),
    "minimum": ("number", None, "minimum({}, {})"),
    "bitwise_and": ("any", None, "{} & {}"),
    "bitwise_or": ("any", None, "{} | {}"),
    "bitwise_xor": ("any", None, "{} ^ {}"),
    "bitwise_not": ("any", None, "~{}"),
    "bitwise_left_shift": ("number", None, "{} << {}"),
    "bitwise_right_shift": ("number", None, "{} >> {}"),
    "logical_and": ("bool", None, "{} & {}"),
    "logical_or": ("bool", None, "{} | {}"),
    "logical_xor": ("bool", None, "{} ^ {}"),
    "logical_not": ("bool", None, "~{}"),
    "eq": ("any", "bool", "{} == {}"),
    "ne": ("any", "bool", "{} != {}"),
    "lt": ("number", "bool", "{} < {}"),
    "le": ("number", "bool", "{} <= {}"),
    "gt": ("number", "bool", "{} > {}"),
    "ge": ("number", "bool", "{} >= {}"),
    **{
        name: ("float", None, name + "({})")
        for name in (
            "exp",
            "exp2",
            "log",
            "log2",
            "tanh",
            "sigmoid",
            "sqrt",
            "rsqrt",
            "erf",
            "sin",
            "cos",
            "log1p",
        )
    },
    "round_down": ("float", None, "floor({})"),
    "round_even": ("float", None, "round({})"),
}

SYNONYMS = {
    "absolute": "abs",
    "and": "bitwise_and",
    "clip": "clamp",
    "divide": "div",
    "floordiv": "floor_divide",
    "greater": "gt",
    "greater_equal": "ge",
    "invert": "bitwise_not",
    "less": "lt",
    "less_equal": "le",
    "log_sigmoid": "logsigmoid",
    "lshift": "bitwise_left_shift",
    "max": "maximum",
    "min": "minimum",
    "mod": "remainder",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "or": "bitwise_or",
    "rshift": "bitwise_right_shift",
    "special_erf": "erf",
    "special_exp2": "exp2",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "truediv": "true_divide",
    "xor": "bitwise_xor",
}


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _trunc(x: Any) -> Any:
    return x.ceil().where(x < 0, x.floor())


def _div(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return (-(-x // y)).where((x < 0) != (y < 0), x // y)
    return x // y if rounding_mode else x / y


def _pow(x: Any, y: Any) -> Any:
    if x.kind == "float" or y.kind == "float":
        return x.power(y)
    if x.text == "2":
        return 1 << y
    if not y.text.isdigit() or int(y.text) > 64:
        return x.power(y).round().long()
    result = x if y.text != "0" else x * 0 + 1
    for _ in range(int(y.text) - 1):
        result = result * x
    return result


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    y = x * beta
    return x.where(y > threshold, y.minimum(threshold).exp().log1p() / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (1.5957691216057308 * (x + 0.044715 * x * x * x)).sigmoid()
    return 0.5 * x * (1 + (x * 0.7071067811865476).erf())


# Those that are made of others. Their positional arguments are symbols.
COMPOSED: dict[str, Callable[..., Any]] = {
    "ceil": lambda x: -((-x).floor()),
    "clamp": _clamp,
    "clamp_max": lambda x, max: x.minimum(max),
    "clamp_min": lambda x, min: x.maximum(min),
    "div": _div,
    "expm1": lambda x: (x + x * x * 0.5).where(x.abs() < 1e-3, x.exp() - 1),
    "floor": lambda x: x.round_down() if x.kind == "float" else x,
    "fmod": lambda x, y: x - _div(x, y, rounding_mode="trunc") * y,
    "gelu": _gelu,
    "isinf": lambda x: x.abs() == float("inf"),
    "isnan": lambda x: x != x,
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.where(x > 0, x * negative_slope),
    "log10": lambda x: x.log() * 0.4342944819032518,
    "logsigmoid": lambda x: -_softplus(-x),
    "masked_fill": lambda x, mask, value: x.where(~mask, value),
    "pow": _pow,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x, inplace=False: x.where(x > 0, 0),
    "round": lambda x: x.round_even() if x.kind == "float" else x,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "softplus": _softplus,
    "square": lambda x: x * x,
    "trunc": _trunc,
}
