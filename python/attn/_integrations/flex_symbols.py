"""Stand-ins for a score and its indices, which write down what a function does with them."""

import functools
import math
import numbers
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._core.errors import Error
from .._core.native import MAX_RANK, PACKAGE
from .._core.tensors import type_name
from .flex_rules import COMPOSED, SPELLED, SYNONYMS

# What a value varies with.
ROWS, COLS = 1, 2
_KINDS = ("bool", "int", "float")
_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}
_CASTS |= {"double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_UNCHANGED = ("clone", "contiguous", "squeeze", "unsqueeze", "pos", "as_tensor")
_KEEP_NATURAL = ("add", "mul", "floor_divide", "minimum", "bitwise_right_shift")
_FOLDS = {"any": "logical_or", "all": "logical_and", "sum": "add", "amax": "max", "amin": "min"}
_LONGEST_VECTOR = 256


def refuse(problem: str) -> NoReturn:
    """Names the user's line."""
    ours = str(PACKAGE) + "/", str(Path(torch.__file__).parent) + "/"
    frame = [each for each in traceback.extract_stack() if not each.filename.startswith(ours)][-1]
    raise Error(f"{frame.filename}:{frame.lineno}: flex_attention {problem}\n    {frame.line}")


def _get_kind(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def as_argument(tensor: torch.Tensor) -> torch.Tensor:
    """A captured tensor as the kernel takes it."""
    if type_name(tensor.dtype) is None:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.int()
    return tensor if tensor.ndim else tensor[None]


class Traced:
    """Sends every operator, method and function of PyTorch to its trace, by name."""

    trace: "Trace"
    device = None
    __hash__ = object.__hash__
    # NumPy's numbers then leave their operators to this class.
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, inputs: Any, named: Any = None) -> Any:
        flat = [*inputs, *(named or {}).values()]
        flat += [x for each in flat if isinstance(each, tuple | list) for x in each]
        trace = [each for each in flat if isinstance(each, Traced)][0].trace
        name = function.__name__
        if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            name = str(function)
        elif name == "where" and function is torch.where:
            name = "select"
        return trace.call(name.strip("_") if name.endswith("__") else name, inputs, named or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *inputs, **named: self.trace.call(name, (self, *inputs), named)

    def __getitem__(self, index: Any) -> Any:
        return self.trace.call("getitem", (self, index), {})

    def __bool__(self) -> NoReturn:
        refuse("cannot branch on a score or an index; use torch.where, & and |")

    def __index__(self) -> NoReturn:
        refuse("cannot make a Python number of a score or an index; use PyTorch's functions")

    __float__ = __int__ = __index__


def _add_operator(name: str, is_reflected: bool) -> None:
    def operate(*operands: Any) -> Any:
        return operands[0].trace.call(name, operands[::-1] if is_reflected else operands, {})

    setattr(Traced, f"__{'r' * is_reflected}{name}__", operate)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]:
    _add_operator(_name, False)
    _add_operator(_name, True)
for _name in ["lshift", "rshift", "matmul"]:
    _add_operator(_name, False)
    _add_operator(_name, True)
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]:
    _add_operator(_name, False)


class Symbol(Traced):
    """One number for each score. `text` is a name or a literal."""

    shape, ndim = (), 0

    def __init__(
        self, trace: "Trace", text: str, kind: str, uses: int = 0, is_natural: bool = False
    ) -> None:
        self.trace, self.text, self.kind, self.uses = trace, text, kind, uses
        self.is_natural, self.dtype = is_natural, _DTYPES[kind]


class Part(Traced):
    """A captured tensor with only its first axes indexed."""

    def __init__(self, trace: "Trace", tensor: torch.Tensor, indices: list[Symbol]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices


class Vector(Traced):
    def __init__(self, trace: "Trace", items: list[Symbol]) -> None:
        self.trace, self.items = trace, items


class Trace:
    def __init__(self) -> None:
        # Each statement, and what it varies with.
        self.lines: list[tuple[str, int]] = []
        self.inputs: list[str] = []
        # The inputs t0, t1 and so on.
        self.captured: list[torch.Tensor] = []
        self._names: dict[str, str] = {}

    def emit(self, text: str, kind: str, uses: int, is_natural: bool = False) -> Symbol:
        if text not in self._names:
            self._names[text] = f"x{len(self.lines)}"
            self.lines.append((f"{self._names[text]} = {text}", uses))
        return Symbol(self, self._names[text], kind, uses, is_natural)

    def take(self, function: str, result: Any, kind: str) -> Symbol:
        """What one of the user's functions returned."""
        if result is None or not isinstance(symbol := self._lift(result), Symbol):
            raise Error(f"'{function}' must return one value for each score")
        return self._convert(symbol, kind)

    def _lift(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.load(value, [])
        if isinstance(value, bool):
            return Symbol(self, str(value), "bool")
        if isinstance(value, numbers.Integral):
            return Symbol(self, str(int(value)), "int", is_natural=int(value) >= 0)
        if isinstance(value, numbers.Real):
            return Symbol(self, "(inf - inf)" if math.isnan(value) else repr(float(value)), "float")
        return value

    def _convert(self, x: Symbol, kind: str) -> Symbol:
        if x.kind == kind:
            return x
        if kind == "float" and x.text.lstrip("-").isdigit():
            return Symbol(self, x.text + ".0", kind)
        text = {"bool": "{} != 0", "int": "i64({})", "float": "f32({})"}[kind].format(x.text)
        return self.emit(text, kind, x.uses, x.kind == "bool")

    def _capture(self, tensor: torch.Tensor) -> str:
        known = [i for i, each in enumerate(self.captured) if each is tensor]
        if known:
            return f"t{known[0]}"
        if tensor.is_complex() or tensor.ndim > MAX_RANK:
            refuse(f"cannot read a tensor of {tensor.dtype} with {tensor.ndim} axes")
        name = f"t{len(self.captured)}"
        self.captured.append(tensor)
        dtype = type_name(tensor.dtype) or ("f32" if tensor.is_floating_point() else "i32")
        extents = ", ".join([f"{name.upper()}_{axis}" for axis in range(max(tensor.ndim, 1))])
        self.inputs.append(f"{name}: {dtype}[{extents}]")
        return name

    def _spell_indices(self, name: str, indices: Sequence[Symbol]) -> list[str]:
        """As in PyTorch, a negative one counts from the end."""
        texts = []
        for axis, x in enumerate(indices):
            if not isinstance(x, Symbol) or x.kind != "int":
                refuse("indexes a tensor with whole numbers only")
            wrapped = f"where({x.text} < 0, {x.text} + {name.upper()}_{axis}, {x.text})"
            texts.append(x.text if x.is_natural else self.emit(wrapped, "int", x.uses).text)
        return texts

    def load(self, tensor: torch.Tensor, indices: Sequence[Any]) -> Any:
        indices = [self._lift(index) for index in indices]
        if len(indices) > tensor.ndim:
            refuse(f"got {len(indices)} indices for a tensor of {tensor.ndim} axes")
        if len(indices) < tensor.ndim:
            return Part(self, tensor, list(indices))
        name, kind = self._capture(tensor), _get_kind(tensor.dtype)
        texts = self._spell_indices(name, indices) or ["0"]
        ranges = [text for text, x in zip(texts, indices, strict=False) if x.uses]
        # Ranges load whole tiles and vectors. Anything else is a gather.
        if ranges in (["rows"], ["cols.T"], ["rows", "cols.T"]):
            text = f"{name}[{', '.join(texts).replace('cols.T', 'cols')}]"
            text += ".T" if ranges == ["cols.T"] else ""
        else:
            text = f"{name}[{', '.join(['rows + 0' if x == 'rows' else x for x in texts])}]"
        is_narrow = (kind == "float" and tensor.itemsize < 4) or tensor.dtype == torch.uint32
        text = f"{'f32' if kind == 'float' else 'i64'}({text})" if is_narrow else text
        return self.emit(text, kind, _join_uses(indices))

    def call(self, name: str, inputs: Sequence[Any], named: dict[str, Any]) -> Any:
        if name == "getitem":
            return self._index(inputs[0], inputs[1])
        if name[0] == "r" and hasattr(Traced, f"__{name}__") and name != "rshift":
            name, inputs = name[1:], inputs[::-1]
        if name in ("to", "type", "type_as") or name in _CASTS:
            options = [_CASTS.get(name), *inputs[1:], *named.values()]
            options = [getattr(x, "dtype", x) for x in options]
            dtypes = [x for x in options if isinstance(x, torch.dtype)]
            name, inputs, named = "cast", inputs[:1], {"dtype": dtypes[0] if dtypes else None}
        if name in _UNCHANGED:
            return inputs[0]
        values = [self._lift(each) for each in inputs]
        if name in ("dot", "matmul", "inner") and len(values) == 2:
            return self._dot(*values)
        if any(isinstance(each, Part | Vector) for each in values):
            return self._call_on_vectors(name, values, named)
        try:
            return self._call_on_symbols(SYNONYMS.get(name, name), values, named)
        except (TypeError, IndexError):
            pass
        refuse(f"cannot translate '{name}' with these arguments")

    def _call_on_symbols(self, name: str, values: list[Any], named: dict[str, Any]) -> Any:
        if name in ("add", "sub") and "alpha" in named:
            values, named = [values[0], values[1] * named["alpha"]], {}
        if name in COMPOSED:
            return COMPOSED[name](*values, **named)
        if name in SPELLED:
            return self._spell(name, [*values, *map(self._lift, named.values())])
        if name in ("where", "select"):
            values = [*values, *map(self._lift, named.values())]
            condition, x, y = values if name == "select" else (values[1], values[0], values[2])
            x, y = self._promote([x, y], "bool")
            text = f"where({self._convert(condition, 'bool').text}, {x.text}, {y.text})"
            return self.emit(text, x.kind, _join_uses(values), x.is_natural and y.is_natural)
        if name == "cast":
            return self._cast(values[0], named["dtype"])
        if (fill := name.removeprefix("new_").removesuffix("_like")) != name:
            value = {"ones": 1, "zeros": 0}.get(fill, named.get("fill_value", values[-1]))
            if fill in ("ones", "zeros", "full"):
                kind = _get_kind(named.get("dtype") or values[0].dtype)
                is_flag = kind == "bool" and isinstance(value, int)
                return self._convert(self._lift(bool(value) if is_flag else value), kind)
        refuse(f"cannot translate '{name}'")

    def _promote(self, values: Sequence[Symbol], least: str) -> list[Symbol]:
        if not all(isinstance(each, Symbol) for each in values):
            raise TypeError
        kind = _KINDS[max([_KINDS.index(least)] + [_KINDS.index(x.kind) for x in values])]
        return [self._convert(each, kind) for each in values]

    def _spell(self, name: str, values: list[Symbol]) -> Symbol:
        takes, gives, pattern = SPELLED[name]
        if len(values) != pattern.count("{}"):
            raise TypeError
        if takes == "bool":
            values = [self._convert(each, "bool") for each in self._promote(values, "bool")]
        values = self._promote(values, {"number": "int", "any": "bool"}.get(takes, takes))
        texts, naturals = [x.text for x in values], [x.is_natural for x in values]
        # and_masks and or_masks start from these.
        if (pattern, texts[0]) in (("{} & {}", "True"), ("{} | {}", "False")):
            return values[1]
        is_natural = (
            name == "abs"
            or (name in _KEEP_NATURAL and all(naturals))
            or (name in ("maximum", "bitwise_and") and any(naturals))
            or (name == "remainder" and naturals[1])
        )
        kind = gives or values[0].kind
        return self.emit(pattern.format(*texts), kind, _join_uses(values), is_natural)

    def _cast(self, x: Symbol, dtype: torch.dtype | None) -> Symbol:
        if dtype is None:
            return x
        x = self._convert(x, _get_kind(dtype))
        if x.kind == "float" and dtype.itemsize < 4:
            return self.emit(f"f32({type_name(dtype)}({x.text}))", "float", x.uses)
        return x

    def _index(self, source: Any, index: Any) -> Any:
        indices = list(index) if isinstance(index, tuple) else [index]
        while indices and (indices[-1] is Ellipsis or _is_whole_slice(indices[-1])):
            indices.pop()
        if isinstance(source, Part):
            return self.load(source.tensor, source.indices + indices)
        if isinstance(source, Vector) and isinstance(index, int):
            return source.items[index]
        if not isinstance(source, torch.Tensor):
            refuse("can index only captured tensors")
        return self.load(source, indices)

    def _unroll(self, x: Any) -> list[Symbol]:
        if not isinstance(x, Part):
            return x.items if isinstance(x, Vector) else [x]
        if len(x.indices) + 1 != x.tensor.ndim or not 0 < x.tensor.shape[-1] <= _LONGEST_VECTOR:
            refuse(f"takes numbers, and vectors of at most {_LONGEST_VECTOR}; index each axis")
        return [self.load(x.tensor, [*x.indices, i]) for i in range(x.tensor.shape[-1])]

    def _call_on_vectors(self, name: str, values: list[Any], named: dict[str, Any]) -> Any:
        if name in _FOLDS:
            fold = _FOLDS[name]
            return functools.reduce(
                lambda *pair: self.call(fold, pair, {}), self._unroll(values[0])
            )
        lists = [self._unroll(each) for each in values]
        length = max([len(each) for each in lists])
        if any(len(each) not in (1, length) for each in lists):
            refuse(f"got vectors of different lengths for '{name}'")
        rows = [[each[i % len(each)] for each in lists] for i in range(length)]
        return Vector(self, [self.call(name, row, named) for row in rows])

    def _dot(self, x: Any, y: Any) -> Any:
        """A query's vector times a key's goes to the tensor cores."""
        for left, right in ((x, y), (y, x)):
            if _is_row_of(left, "rows") and _is_row_of(right, "cols.T"):
                tiles = [self._spell_rows(each) for each in (left, right)]
                if left.tensor.dtype == right.tensor.dtype:
                    return self.emit(f"dot({tiles[0]}, {tiles[1]}.T)", "float", ROWS | COLS)
        return (x * y).sum()

    def _spell_rows(self, part: Part) -> str:
        name = self._capture(part.tensor)
        texts = ", ".join(self._spell_indices(name, part.indices)).replace("cols.T", "cols")
        text = f"{name}[{texts}, 0:{part.tensor.shape[-1]}]"
        return self.emit(text, "float", _join_uses(part.indices)).text


def _join_uses(values: Sequence[Symbol]) -> int:
    return sum([axis for axis in (ROWS, COLS) if any(x.uses & axis for x in values)])


def _is_whole_slice(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _is_row_of(part: Any, positions: str) -> bool:
    return (
        isinstance(part, Part)
        and part.tensor.is_floating_point()
        and len(part.indices) + 1 == part.tensor.ndim
        and [x.text for x in part.indices if x.uses] == [positions]
    )
