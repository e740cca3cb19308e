"""Translates the ATen operators that PyTorch's dispatcher makes of a function's calls."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from .._core.errors import Error
from .flex_rules import RULES, cast, compute, convert_operand, get_operand_type
from .flex_symbols import LEARNED, Symbol, refuse
from .flex_tensors import Axis, Memory, Part, make_part

aten = torch.ops.aten
Inputs = Sequence[Any]
Named = dict[str, Any]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERANDS = ("Tensor", "number", "Optional[Tensor]", "Optional[number]")
_RENAMED = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
# Views that read the same memory as something else.
_REINTERPRETING = (aten.view.dtype, aten._neg_view.default, aten.view_as_complex.default)
# These only move elements about.
_MOVES = ("cat", "clone", "flip", "repeat", "roll", "stack")
_FILLS = ("fill", "full", "full_like", "new_full", "scalar_tensor")
_PLAIN_FILLS = {"ones": 1, "zeros": 0, "zero": 0, "empty": 0}
_FOLDS = {"sum": "add", "mean": "add", "prod": "mul", "any": "logical_or", "all": "logical_and"}
_FOLDS |= {"amax": "maximum", "max": "maximum", "amin": "minimum", "min": "minimum"}
_SCANS = {"cumsum": "add", "cumprod": "mul"}


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, each) for each in value])
    if type(value) is dict:
        return {name: map_tensors(function, each) for name, each in value.items()}
    return value


def flatten(values: Any) -> list[Any]:
    found = []
    for value in values:
        value = (value.start, value.stop, value.step) if type(value) is slice else value
        found += flatten(value) if isinstance(value, list | tuple) else [value]
    return found


class NeedsValue(Error):
    """PyTorch asked for the number in a stand-in."""


class Operator:
    """What translation asks of an overload, worked out once."""

    def __init__(self, op: Any) -> None:
        self.name = str(op.overloadpacket).removeprefix("aten.")
        self.names = [each.name for each in op._schema.arguments]
        self.operands = {each.name for each in op._schema.arguments if str(each.type) in _OPERANDS}
        self.operands -= {"condition", "mask"}
        self.is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
        )
        self.is_foreign = op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags
        self.is_foreign |= op in _REINTERPRETING
        self.is_view = (
            op.is_view or torch.Tag.inplace_view in op.tags or self.name == "_unsafe_view"
        )
        self.writes = op._schema.is_mutable and not self.is_view


_describe = functools.cache(Operator)


class Translator(TorchDispatchMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory, self.lines = memory, memory.lines
        # The operators that PyTorch is spelling with others. The first is the user's.
        self._decomposing: list[Any] = []

    def __torch_dispatch__(self, op: Any, _: Any, inputs: Inputs = (), named: Any = None) -> Any:
        named, about = dict(named or ()), _describe(op)
        if "device" in named:
            named |= {"device": torch.device("cpu"), "pin_memory": False}
        if about.is_composite:
            with self:
                return op.decompose(*inputs, **named)
        if about.is_foreign:
            return self._refuse(op)
        if about.writes:
            return self._write(op, inputs, named)
        if (found := self._translate_unread(about, inputs, named)) is not None:
            return found
        loaded, named = map_tensors(self.memory.load, (inputs, named))
        if about.name == "detach":
            return self._detach(loaded[0])
        if about.is_view:
            return op(*loaded, **named)
        if all(map(self._is_literal, flatten([loaded, [*named.values()]]))) and (
            "empty" not in about.name
        ):
            return op(*loaded, **named)
        if about.name == "_local_scalar_dense":
            raise NeedsValue
        if (found := self._translate(op, about, loaded, named)) is not None:
            return found
        return self._decompose(op, loaded, named)

    def _is_literal(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return self.memory.is_literal(value)
        return not isinstance(value, _SYMBOLIC)

    def _refuse(self, op: Any) -> None:
        refuse(f"cannot translate '{_describe([*self._decomposing, op][0]).name}'")

    def _decompose(self, op: Any, inputs: Inputs, named: Named) -> Any:
        if op in self._decomposing or op not in decomposition_table:
            self._refuse(op)
        self._decomposing.append(op)
        try:
            with self:
                result = decomposition_table[op](*inputs, **named)
        finally:
            self._decomposing.pop()
        return self._refuse(op) if result is NotImplemented else result

    def _try(self, op: Any, inputs: Inputs, named: Named) -> Any:
        """Runs the operator on the stand-ins, for PyTorch's checks, shapes and types."""
        plain = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
        inputs = [plain.get(type(x), x) for x in inputs]
        # Under vmap, a truth value may be subtracted from a number.
        if _describe(op).name in ("sub", "sub_", "rsub"):
            inputs[:2] = [_widen_truth(x, torch.result_type(*inputs[:2])) for x in inputs[:2]]
        return op(*inputs, **{name: plain.get(type(x), x) for name, x in named.items()})

    def _write(self, op: Any, inputs: Inputs, named: Named) -> Any:
        name = _describe(op).name
        pure = getattr(aten, _RENAMED.get(name, name.removesuffix("_")), None)
        if pure is None or pure is op.overloadpacket:
            refuse(f"cannot translate '{name}' with an output to write to")
        loaded, named = map_tensors(self.memory.load, (inputs, named))
        target = loaded[0]
        self._try(op, [target.clone(), *loaded[1:]], named)
        with self:
            result = loaded[1] if name == "copy_" else pure(*loaded, **named)
        self.memory.write(target, self._convert(result, target.dtype))
        return inputs[0]

    def _convert(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        cells = [x if tensor.dtype == dtype else cast(x, dtype) for x in self.memory.read(tensor)]
        return self.memory.make(cells, tensor.shape, dtype)

    def _detach(self, tensor: torch.Tensor) -> torch.Tensor:
        cells = self.memory.read(tensor)
        if not any(x.uses & LEARNED for x in cells):
            return tensor.detach()
        stopped = [replace(x.apply("stop_gradient"), is_rough=x.is_rough) for x in cells]
        stopped = [replace(x, uses=x.uses & ~LEARNED) for x in stopped]
        self.memory.freeze(tensor)
        return self.memory.freeze(self.memory.make(stopped, tensor.shape, tensor.dtype))

    def _translate_unread(self, about: Operator, inputs: Inputs, named: Named) -> Any:
        """The operators that need not read all of a captured tensor."""
        if not inputs:
            return None
        name, first = about.name, inputs[0]
        if name == "index":
            return self._index(first, inputs[1])
        if name == "index_select" and first.ndim:
            index = self.memory.load(inputs[2]).reshape(-1)
            return self._index(first, [None] * (inputs[1] % first.ndim) + [index])
        if name == "embedding" and (len(inputs) < 3 or inputs[2] < 0) and not any(inputs[3:]):
            return self._index(first, [inputs[1]])
        if name == "gather" and first.ndim == inputs[2].ndim > 0:
            return self._gather(first, inputs[1] % first.ndim, inputs[2])
        if name == "select" and isinstance(inputs[2], torch.SymInt):
            return self.memory.pick(first, {inputs[1] % first.ndim: self.lines.lift(inputs[2])})
        if not isinstance(first, Part) or first.loaded is not None:
            return None
        if name == "dot":
            return self._multiply_rows(*inputs)
        if name.startswith("new_"):
            with self:
                return getattr(aten, name)(torch.ones((), dtype=first.dtype), *inputs[1:], **named)
        return self.memory.view_part(name, first, inputs[1:])

    def _read_indices(self, index: torch.Tensor, shape: Sequence[int]) -> list[Symbol]:
        if index.is_floating_point() or index.dtype in (torch.bool, torch.uint8):
            refuse(f"indexes a tensor with whole numbers only, not {index.dtype}")
        return self.memory.read(index, shape)

    def _index(self, source: torch.Tensor, indices: Inputs) -> torch.Tensor:
        given = {axis: x for axis, x in enumerate(indices) if x is not None}
        shape = () if not any(x.ndim for x in given.values()) else _broadcast(*given.values())
        places = zip(*[self._read_indices(x, shape) for x in given.values()], strict=True)
        picked = [self.memory.pick(source, dict(zip(given, x, strict=True))) for x in places]
        if not shape:
            return picked[0] if picked[0].ndim else self.memory.load(picked[0])
        rest = [size for axis, size in enumerate(source.shape) if axis not in given]
        cells = [x for each in picked for x in self.memory.read(each)]
        result = self.memory.make(cells, [*shape, *rest], source.dtype)
        # The indices' axes come first, unless the axes that they replace are neighbours.
        first = min(given) if max(given) - min(given) + 1 == len(given) else 0
        return result.movedim([*range(len(shape))], [*range(first, first + len(shape))])

    def _gather(self, source: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
        cells, places = [], itertools.product(*map(range, index.shape))
        for place, x in zip(places, self._read_indices(index, index.shape), strict=True):
            picked = dict(enumerate(map(self.lines.lift, place))) | {axis: x}
            cells += self.memory.read(self.memory.pick(source, picked))
        return self.memory.make(cells, index.shape, source.dtype)

    def _multiply_rows(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor | None:
        """A query's vector times a key's goes to the tensor cores."""
        sides = {_find_positions(each): each for each in (x, y)}
        if {*sides} != {"rows", "cols.T"} or (x.dtype, x.shape) != (y.dtype, y.shape):
            return None
        left, right = [
            self.lines.load_rows(part.source, [index for _, index in sorted(part.indices.items())])
            for part in (sides["rows"], sides["cols.T"])
        ]
        product = self.lines.emit(f"dot({left.text}, {right.text}.T)", float, [left, right])
        return self.memory.make([replace(product, is_wide=True)], (), x.dtype)

    def _translate(self, op: Any, about: Operator, inputs: Inputs, named: Named) -> Any:
        name = about.name
        if name in RULES:
            return self._map(op, about, inputs, named)
        if name == "log_sigmoid_forward":
            with self:
                return -aten.softplus(-inputs[0]), torch.zeros(0)
        if name == "_to_copy":
            return self._convert(inputs[0], named.get("dtype") or inputs[0].dtype)
        if name in _MOVES:
            return self._move(op, inputs, named)
        plain = name.removeprefix("new_").removesuffix("_like").removesuffix("_strided")
        if name in _FILLS or plain in _PLAIN_FILLS:
            like, value = self._try(op, inputs, named), _PLAIN_FILLS.get(plain, inputs[-1])
            cells = [cast(x, like.dtype) for x in self._read(value, like.shape)]
            return self.memory.make(cells, like.shape, like.dtype)
        if name in _FOLDS or name in _SCANS or name in ("argmax", "argmin"):
            axes = (dict(zip(about.names, inputs, strict=False)) | named).get("dim")
            return self._reduce(name, inputs[0], axes, self._try(op, inputs, named))
        if name in ("dot", "mv", "mm", "bmm"):
            return self._multiply(inputs[0], inputs[1], self._try(op, inputs, named))
        return None

    def _read(self, value: Any, shape: Sequence[int]) -> list[Symbol]:
        if isinstance(value, torch.Tensor):
            return self.memory.read(value, shape)
        return [self.lines.lift(value)] * math.prod(shape)

    def _map(self, op: Any, about: Operator, inputs: Inputs, named: Named) -> torch.Tensor:
        like = self._try(op, inputs, named)
        examples = [x.node.pytype(1) if isinstance(x, _SYMBOLIC) else x for x in inputs]
        dtype = get_operand_type(about.name, examples, like.dtype)
        columns = []
        for name, value in [*zip(about.names, inputs, strict=False), *named.items()]:
            if name in about.operands and value is not None:
                cells = self._read(value, like.shape)
                columns.append([convert_operand(about.name, x, value, dtype) for x in cells])
            elif isinstance(value, torch.Tensor):
                columns.append([x.as_kind(bool) for x in self._read(value, like.shape)])
            else:
                columns.append([value] * like.numel())
        count = len(inputs)
        cells = [
            compute(about.name, dtype, *row[:count], **dict(zip(named, row[count:], strict=True)))
            for row in zip(*columns, strict=True)
        ]
        return self.memory.make(cells, like.shape, like.dtype)

    def _move(self, op: Any, inputs: Inputs, named: Named) -> torch.Tensor:
        """PyTorch moves the elements' numbers."""
        like, cells = op(*inputs, **named), list[Symbol]()

        def number(tensor: torch.Tensor) -> torch.Tensor:
            cells.extend(self.memory.read(self._convert(tensor, like.dtype)))
            return torch.arange(len(cells) - tensor.numel(), len(cells)).view(tensor.shape)

        order = op(*map_tensors(number, inputs), **named).flatten().tolist()
        return self.memory.make([cells[i] for i in order], like.shape, like.dtype)

    def _reduce(self, name: str, tensor: torch.Tensor, axes: Any, like: Any) -> Any:
        tensor = tensor if tensor.ndim else tensor[None]
        axes = [axes] if isinstance(axes, int) else axes or range(tensor.ndim)
        axes, last = sorted(axis % tensor.ndim for axis in axes), [*range(-len(axes), 0)]
        moved = tensor.movedim(axes, last)
        length, count = math.prod(moved.shape[last[0] :]), math.prod(moved.shape[: last[0]])
        if length == 0:
            refuse(f"cannot translate '{name}' of an empty axis")
        is_search = isinstance(like, tuple) or name.startswith("arg")
        dtype = tensor.dtype if is_search else torch.bool if name in ("any", "all") else like.dtype
        cells = self.memory.read(self._convert(moved, dtype))
        groups = [cells[i * length : (i + 1) * length] for i in range(count)]
        if is_search:
            found = [_search("gt" if "max" in name else "lt", dtype, each) for each in groups]
            shape = like[0].shape if isinstance(like, tuple) else like.shape
            values = self.memory.make([x for x, _ in found], shape, dtype)
            places = self.memory.make([x for _, x in found], shape, torch.int64)
            return (values, places) if isinstance(like, tuple) else places
        wide = _get_sum_type(dtype)
        fold = functools.partial(compute, (_FOLDS | _SCANS)[name], wide)
        if name in _SCANS:
            cells = [cast(x, dtype) for each in groups for x in itertools.accumulate(each, fold)]
            return self.memory.make(cells, moved.shape, dtype).movedim(last, axes).view(like.shape)
        cells = [functools.reduce(fold, each) for each in groups]
        if name == "mean":
            cells = [compute("div", wide, x, x.alike(length)) for x in cells]
        return self.memory.make([cast(x, like.dtype) for x in cells], like.shape, like.dtype)

    def _multiply(self, x: torch.Tensor, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        x, y = [self._convert(each, _get_sum_type(like.dtype)) for each in (x, y)]
        with self:
            terms = x * y if y.ndim == 1 else x.unsqueeze(-2) * y.mT.unsqueeze(-3)
            return terms.sum(-1).to(like.dtype)


def _widen_truth(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, torch.Tensor):
        return x.to(dtype) if x.dtype == torch.bool else x
    return int(x) if isinstance(x, bool) and dtype != torch.bool else x


def _broadcast(*tensors: torch.Tensor) -> Sequence[int]:
    return tuple(torch.broadcast_shapes(*[x.shape for x in tensors]))


def _get_sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _search(order: str, dtype: torch.dtype, cells: Sequence[Symbol]) -> tuple[Symbol, Symbol]:
    """The first extreme, which a NaN is, and its position."""
    best, place = cells[0], cells[0].lines.lift(0)
    for i, x in enumerate(cells[1:], 1):
        is_better = compute(order, dtype, x, best)
        if x.kind is float:
            is_better = is_better | (x.differs(x) & best.equals(best))
        best, place = is_better.choose(x, best), is_better.choose(i, place)
    return best, place


def _find_positions(part: torch.Tensor) -> str | None:
    """For a whole last axis of floats: the one index of it that varies over a tile."""
    if not isinstance(part, Part) or part.loaded is not None:
        return None
    varying = [x.text for x in part.indices.values() if x.uses]
    is_row = part.axes == [Axis(part.source.ndim - 1)] and 0 < part.shape[0] <= 1024
    is_float = part.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return varying[0] if is_row and is_float and len(varying) == 1 else None


def capture(tensor: torch.Tensor) -> Part:
    return make_part(tensor, {}, [*map(Axis, range(tensor.ndim))])
