"""One number for each score, and the lines of source that compute it."""

import math
import operator
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._core.errors import Error
from .._core.native import MAX_RANK, PACKAGE
from .._core.tensors import type_name
from .._functions.checks import LARGEST_F32

# What a value depends on. LEARNED is anything that needs a gradient.
ROWS, COLS, SCORE, LEARNED = 1, 2, 4, 8
Bounds = tuple[int, int]
ANY: Bounds = (-(2**63), 2**63 - 1)
POSITION: Bounds = (0, 2**31 - 2)
_WIDENED = {torch.int16: torch.int32, torch.uint16: torch.int32}
_NAME = re.compile(r"\bx\d+\b")
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
}


def refuse(problem: str) -> NoReturn:
    """Names the user's line."""
    ours = str(PACKAGE) + "/", str(Path(torch.__file__).parent) + "/", "<eval_with_key>"
    frame = [each for each in traceback.extract_stack() if not each.filename.startswith(ours)][-1]
    place = f"{frame.filename}:{frame.lineno}"
    raise Error(f"{place}: flex_attention {problem}\n    {frame.line}") from None


def get_kind(dtype: torch.dtype) -> type:
    if dtype.is_complex or dtype == torch.uint64:
        refuse(f"cannot compute in {dtype}")
    return bool if dtype == torch.bool else float if dtype.is_floating_point else int


def _get_bounds(dtype: torch.dtype) -> Bounds:
    if get_kind(dtype) is not int:
        return ANY
    limits = torch.iinfo(dtype)
    return limits.min, limits.max


def _get_stored_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if type_name(dtype) else _WIDENED.get(dtype, torch.float32)


def as_argument(value: Any, device: Any) -> Any:
    """A captured tensor or a symbolic number, as the kernel takes it."""
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, torch.SymFloat):
        # The operator would be specialised to the value of a real scalar.
        return torch.full((1,), value, dtype=torch.float32, device=device)
    if (stored := _get_stored_type(value.dtype)) != value.dtype:
        value = value.to(stored)
    # As in PyTorch, a lone number may lie on the CPU.
    if device is not None and value.device != device and value.numel() == 1:
        value = value.to(device)
    return value if value.ndim else value[None]


def _bound(op: str, x: Bounds, y: Bounds) -> Bounds:
    if op in _FOLDS or (op == "//" and y[0] > 0):
        corners = [a // b if op == "//" else _FOLDS[op](a, b) for a in x for b in y]
        low, high = min(corners), max(corners)
        return (low, high) if ANY[0] <= low and high <= ANY[1] else ANY
    if op == "%":
        return min(y[0] + 1, 0), max(y[1] - 1, 0)
    if op == ">>" or (op == "//" and y[0] == 0):
        return min(x[0], 0), max(x[1], 0)
    if op == "&" and max(x[0], y[0]) >= 0:
        return 0, min([high for low, high in (x, y) if low >= 0])
    if op in "&|^":
        bits = max([max(~low, high).bit_length() for low, high in (x, y)])
        return 0 if min(x[0], y[0]) >= 0 else -(2**bits), 2**bits - 1
    return ANY


def _operator(op: str, is_reflected: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    def operate(self: "Symbol", other: Any) -> "Symbol":
        other = self.alike(other)
        return other.combine(op, self) if is_reflected else self.combine(op, other)

    return operate


@dataclass(slots=True, eq=False)
class Symbol:
    """An f32, an i64 or a truth value. Its operators are the language's, between equal kinds."""

    lines: "Lines"
    # A name or a literal.
    text: str
    kind: type
    uses: int = 0
    bounds: Bounds = ANY
    # Only a literal has one.
    value: Any = None
    # Whether it stands for a float64, some of whose bits it lacks.
    is_rough: bool = False
    # Whether it is a multiple of a sum from the tensor cores, which stays in f32.
    is_wide: bool = False

    def alike(self, other: Any) -> "Symbol":
        return other if isinstance(other, Symbol) else self.lines.lift(self.kind(other))

    def combine(self, op: str, other: "Symbol") -> "Symbol":
        if self.kind is int and op in _FOLDS and None not in (self.value, other.value):
            return self.alike((_FOLDS[op](self.value, other.value) - ANY[0]) % 2**64 + ANY[0])
        # and_masks and or_masks start from these.
        if (self.text, op) in (("True", "&"), ("False", "|")):
            return other
        text = f"{self.text} {op} {other.text}"
        if op in ("<", "<=", ">", ">=", "==", "!="):
            return self.lines.emit(text, bool, [self, other])
        bounds = _bound(op, self.bounds, other.bounds) if self.kind is int else ANY
        return self.lines.emit(text, self.kind, [self, other], bounds)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> "Symbol":
        if self.value is not None:
            return self * -1 if self.kind is int else self.alike(-self.value)
        return self.lines.emit(f"-{self.text}", self.kind, [self], _bound("-", (0, 0), self.bounds))

    def __invert__(self) -> "Symbol":
        bounds = ~self.bounds[1], ~self.bounds[0]
        return self.lines.emit(f"~{self.text}", self.kind, [self], bounds)

    def __abs__(self) -> "Symbol":
        low, high = self.bounds
        bounds = (0, max(-low, high)) if low > ANY[0] else ANY
        return self.lines.emit(f"abs({self.text})", self.kind, [self], bounds)

    def apply(self, function: str) -> "Symbol":
        return self.lines.emit(f"{function}({self.text})", float, [self])

    def extreme(self, function: str, other: Any) -> "Symbol":
        """`function` is maximum or minimum."""
        other = self.alike(other)
        low, high = map(max if function == "maximum" else min, self.bounds, other.bounds)
        text = f"{function}({self.text}, {other.text})"
        return self.lines.emit(text, self.kind, [self, other], (low, high))

    def choose(self, x: Any, y: Any) -> "Symbol":
        """`x` where this holds, and `y` elsewhere. One of them may be a Python number."""
        first, second = (x, x.alike(y)) if isinstance(x, Symbol) else (y.alike(x), y)
        if self.value is not None:
            return first if self.value else second
        ends = first.bounds + second.bounds
        text = f"where({self.text}, {first.text}, {second.text})"
        return self.lines.emit(text, first.kind, [self, first, second], (min(ends), max(ends)))

    def as_kind(self, kind: type) -> "Symbol":
        if self.kind is kind:
            return self
        if self.value is not None and (kind is not int or abs(self.value) < ANY[1]):
            return self.lines.lift(kind(self.value))
        if kind is bool:
            return self.differs(0)
        bounds = (0, 1) if self.kind is bool and kind is int else ANY
        return self.lines.emit(
            f"{'i64' if kind is int else 'f32'}({self.text})", kind, [self], bounds
        )

    def cast(self, dtype: torch.dtype) -> "Symbol":
        """What a tensor of this type would hold."""
        x = self.as_kind(get_kind(dtype))
        if x.kind is int:
            low, high = _get_bounds(dtype)
            if low <= x.bounds[0] and x.bounds[1] <= high:
                return x
            span = high - low + 1
            if x.value is not None:
                return x.alike((x.value - low) % span + low)
            # The compiler can bound a remainder over a block, but not a cast.
            return (x + -low) % span - -low if low else x % span
        if dtype == torch.float64:
            is_exact = self.kind is not int or max(map(abs, self.bounds)) <= 2**24
            return x if is_exact else replace(x, is_rough=True)
        if x.kind is bool:
            return x
        if dtype.itemsize == 4:
            return replace(x, is_rough=False) if x.is_rough else x
        if x.value is not None:
            return x.alike(torch.tensor(x.value, dtype=torch.float32).to(dtype).item())
        if type_name(dtype) is None:
            refuse(f"cannot compute in {dtype}")
        return self.lines.emit(f"f32({type_name(dtype)}({x.text}))", float, [x])


class Lines:
    """The statements and inputs that the two functions add to the kernel."""

    def __init__(self) -> None:
        # The inputs t0, t1 and so on: their declarations, and tensors or symbolic numbers.
        self.inputs: list[str] = []
        self.captured: list[Any] = []
        self._statements: dict[str, tuple[str, int]] = {}
        self._is_learning = torch.is_grad_enabled()

    def emit(
        self, text: str, kind: type, sources: Sequence[Symbol], bounds: Bounds = ANY
    ) -> Symbol:
        uses = 0
        for source in sources:
            uses |= source.uses
        uses &= ~0 if kind is float else ROWS | COLS
        name, _ = self._statements.setdefault(text, (f"x{len(self._statements)}", uses))
        return Symbol(self, name, kind, uses, bounds)

    def list_needed(self, *results: Symbol) -> list[tuple[str, int]]:
        """Each statement that the results need, and what it depends on."""
        needed, found = {result.text for result in results}, []
        for text, (name, uses) in reversed(self._statements.items()):
            if name in needed:
                needed.update(_NAME.findall(text))
                found.append((f"{name} = {text}", uses))
        return found[::-1]

    def lift(self, number: Any) -> Symbol:
        if isinstance(number, torch.SymInt):
            return Symbol(self, self._declare(number, "i64"), int)
        if isinstance(number, torch.SymFloat):
            return self.emit(self._declare(number, "f32[1]") + "[0]", float, [])
        if isinstance(number, bool | torch.SymBool):
            return Symbol(self, str(bool(number)), bool, value=bool(number))
        if isinstance(number, int) and ANY[0] <= number <= ANY[1]:
            text = str(number) if number > ANY[0] else f"({number + 1} - 1)"
            return Symbol(self, text, int, bounds=(number, number), value=number)
        if not isinstance(number, float):
            refuse(f"cannot compute with the number {number}")
        near = (
            math.copysign(math.inf, number) if abs(number) > LARGEST_F32 * (1 + 2**-25) else number
        )
        text = "(inf - inf)" if math.isnan(number) else repr(float(near))
        return Symbol(self, text, float, value=number)

    def _declare(self, value: Any, declaration: str) -> str:
        for i, known in enumerate(self.captured):
            if known is value:
                return f"t{i}"
        name = f"t{len(self.captured)}"
        self.captured.append(value)
        self.inputs.append(f"{name}: {declaration.format(name.upper())}")
        return name

    def capture(self, tensor: torch.Tensor) -> str:
        if tensor.ndim > MAX_RANK:
            refuse(f"cannot read a tensor of {tensor.ndim} axes")
        extents = ", ".join([f"{{0}}_{axis}" for axis in range(max(tensor.ndim, 1))])
        return self._declare(tensor, f"{type_name(_get_stored_type(tensor.dtype))}[{extents}]")

    def spell_size(self, tensor: torch.Tensor, axis: int) -> str:
        return f"{self.capture(tensor).upper()}_{axis}"

    def _read(self, text: str, tensor: torch.Tensor, indices: Sequence[Symbol]) -> Symbol:
        x = self.emit(text, get_kind(tensor.dtype), indices, _get_bounds(tensor.dtype))
        x.uses |= LEARNED if self._is_learning and tensor.requires_grad else 0
        x.is_rough = tensor.dtype == torch.float64
        return x

    def load(self, tensor: torch.Tensor, indices: Sequence[Symbol]) -> Symbol:
        name, texts = self.capture(tensor), [x.text for x in indices] or ["0"]
        varying = [x.text for x in indices if x.uses]
        # Ranges load whole tiles and vectors. Anything else is a gather.
        if varying in (["rows"], ["cols.T"], ["rows", "cols.T"]):
            text = f"{name}[{', '.join(texts).replace('cols.T', 'cols')}]"
            text += ".T" if varying == ["cols.T"] else ""
        else:
            # `rows + 1` is a range too, and a second range would run across. A cast is no range.
            if [x.uses for x in indices].count(ROWS) > 1:
                texts = [f"i64({x.text})" if x.uses == ROWS else x.text for x in indices]
            text = f"{name}[{', '.join(texts)}]"
        if tensor.is_floating_point() and tensor.itemsize < 4:
            text = f"f32({text})"
        return self._read(f"i64({text})" if tensor.dtype == torch.uint32 else text, tensor, indices)

    def load_rows(self, tensor: torch.Tensor, indices: Sequence[Symbol]) -> Symbol:
        """A tile in the tensor's own type, with its last axis across. Only a dot may take it."""
        texts = ", ".join([x.text for x in indices]).replace("cols.T", "cols")
        text = f"{self.capture(tensor)}[{texts}, 0:{int(tensor.shape[-1])}]"
        return self._read(text, tensor, indices)
