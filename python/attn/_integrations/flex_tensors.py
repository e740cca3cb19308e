"""The tensors that a traced function handles, and the symbol behind each of their elements.

What it computes lies in small real tensors, so PyTorch works out types, views and aliases. Their
values are 1, unless they are literals. What it captures is read only once its indices are known.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .flex_symbols import Lines, Symbol, refuse

LONGEST_VECTOR = 256


class Axis(NamedTuple):
    """An axis of a captured tensor, or a slice of one."""

    position: int
    # Only a slice has a length of its own.
    length: int | None = None
    start: int = 0
    step: int = 1


class Part(torch.Tensor):
    """A captured tensor, of which some axes are indexed and the others remain."""

    source: torch.Tensor
    indices: dict[int, Symbol]
    axes: list[Axis]
    # Whether another tensor shares its memory in PyTorch, but would not here.
    is_shared: bool
    loaded: torch.Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        refuse("got a tensor that an earlier call of a function left behind")


def make_part(source: torch.Tensor, indices: dict[int, Symbol], axes: list[Axis]) -> Part:
    shape = [source.shape[x.position] if x.length is None else x.length for x in axes]
    part: Part = torch.Tensor._make_wrapper_subclass(
        Part, shape, strides=[0] * len(shape), storage_offset=0, dtype=source.dtype, device="cpu"
    )
    part.source, part.indices, part.axes = source, indices, axes
    part.is_shared, part.loaded = True, None
    return part


def _get_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _list_offsets(tensor: torch.Tensor) -> list[int]:
    offsets = [tensor.storage_offset()]
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = [offset + i * stride for offset in offsets for i in range(size)]
    return offsets


def _wrap(x: Symbol, size: int | str) -> Symbol:
    """As in PyTorch, a negative index counts from the end."""
    text = f"{x.text} + {size}"
    return x.lines.emit(
        text if x.bounds[1] < 0 else f"where({x.text} < 0, {text}, {x.text})", int, [x]
    )


class Memory:
    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        # By storage. The tensor keeps that alive.
        self._cells: dict[int, tuple[torch.Tensor, list[Symbol]]] = {}
        self._read_only: set[int] = set()

    def make(self, cells: list[Symbol], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if all(x.value is None for x in cells):
            tensor = torch.ones(shape, dtype=dtype)
        else:
            values = [1 if x.value is None else x.value for x in cells]
            tensor = torch.tensor(values, dtype=dtype).view(shape)
        self._cells[_get_key(tensor)] = tensor, cells
        return tensor

    def holds(self, value: Any) -> bool:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        return isinstance(value, Part) or (is_plain and _get_key(value) in self._cells)

    def freeze(self, tensor: torch.Tensor) -> torch.Tensor:
        self._read_only.add(_get_key(tensor))
        return tensor

    def _get_cells(self, tensor: torch.Tensor) -> list[Symbol]:
        """A tensor that was not made here was made from literals."""
        if (key := _get_key(tensor)) not in self._cells:
            count = tensor.untyped_storage().nbytes() // tensor.itemsize
            values = tensor.as_strided([count], [1], 0).tolist()
            self._cells[key] = tensor, [self.lines.lift(x) for x in values]
        return self._cells[key][1]

    def read(self, tensor: torch.Tensor, shape: Sequence[int] | None = None) -> list[Symbol]:
        """Its elements, broadcast to `shape`."""
        tensor = self.load(tensor)
        cells = self._get_cells(tensor)
        spread = tensor if shape is None or tensor.shape == shape else tensor.expand(shape)
        return [cells[offset] for offset in _list_offsets(spread)]

    def write(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if _get_key(tensor) in self._read_only:
            refuse("cannot write to a captured or detached tensor, or a view of one; clone it")
        cells, new = self._get_cells(tensor), self.read(value, tensor.shape)
        tensor.copy_(value)
        for offset, symbol in zip(_list_offsets(tensor), new, strict=True):
            cells[offset] = symbol

    def is_literal(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, Part):
            return False
        return _get_key(tensor) not in self._cells or all(
            x.value is not None for x in self.read(tensor)
        )

    def load(self, tensor: torch.Tensor) -> torch.Tensor:
        """Reads each element of a part."""
        if not isinstance(tensor, Part):
            return tensor
        if tensor.loaded is None:
            shape = [int(size) for size in tensor.shape]
            if math.prod(shape) > LONGEST_VECTOR:
                refuse(f"takes numbers, and vectors of at most {LONGEST_VECTOR}; index each axis")
            cells = [
                self._load_one(tensor, map(self.lines.lift, place))
                for place in itertools.product(*map(range, shape))
            ]
            tensor.loaded = self.make(cells, shape, tensor.dtype)
            if tensor.is_shared:
                self.freeze(tensor.loaded)
        return tensor.loaded

    def _load_one(self, part: Part, place: Iterable[Symbol]) -> Symbol:
        indices = self._locate(part, dict(enumerate(place)))
        return self.lines.load(part.source, [indices[axis] for axis in sorted(indices)])

    def _locate(self, part: Part, picked: Mapping[int, Symbol]) -> dict[int, Symbol]:
        indices = dict(part.indices)
        for axis, x in picked.items():
            position, length, start, step = part.axes[axis]
            if x.bounds[0] < 0:
                x = _wrap(
                    x, self.lines.spell_size(part.source, position) if length is None else length
                )
            x = x if step == 1 else x * step
            indices[position] = x + start if start else x
        return indices

    def pick(self, tensor: torch.Tensor, picked: Mapping[int, Symbol]) -> torch.Tensor:
        """A copy, with these axes indexed."""
        for axis, x in picked.items():
            if x.value is not None and not -tensor.shape[axis] <= x.value < tensor.shape[axis]:
                refuse(f"got the index {x.value} for an axis of {tensor.shape[axis]}")
        if isinstance(tensor, Part) and tensor.loaded is None:
            rest = [axis for i, axis in enumerate(tensor.axes) if i not in picked]
            part = make_part(tensor.source, self._locate(tensor, picked), rest)
            part.is_shared = False
            return part
        tensor = self.load(tensor)
        for axis, x in sorted(picked.items(), reverse=True):
            slices = tensor.unbind(axis)
            x = _wrap(x, len(slices)) if x.value is None and x.bounds[0] < 0 else x
            cells = self.read(slices[x.value or 0])
            for i in range(1, len(slices) if x.value is None else 0):
                cells = [*map(x.equals(i).choose, self.read(slices[i]), cells)]
            tensor = self.make(cells, slices[0].shape, tensor.dtype)
        return tensor

    def view_part(self, name: str, part: Part, inputs: Sequence[Any]) -> Part | None:
        """The views that need not read the part. `inputs` are the operator's other arguments."""
        axes, indices = list(part.axes), part.indices
        if name == "select":
            axis = inputs[0] % part.ndim
            picked: Any = self.pick(part, {axis: self.lines.lift(inputs[1])})
            axes, indices = picked.axes, picked.indices
        elif name == "slice":
            filled: list[Any] = [*inputs, *[0, None, None, 1][len(inputs) :]]
            axis, start, stop, step = filled
            if start or step != 1 or (stop is not None and stop < 2**62):
                kept = range(part.shape[axis])[start:stop:step]
                old = axes[axis]
                first = old.start + kept.start * old.step
                axes[axis] = Axis(old.position, len(kept), first, old.step * kept.step)
        elif name == "permute":
            axes = [axes[axis] for axis in inputs[0]]
        elif name == "transpose" and axes:
            axes[inputs[0]], axes[inputs[1]] = axes[inputs[1]], axes[inputs[0]]
        elif name == "t":
            axes.reverse()
        elif name != "alias":
            return None
        part.is_shared = True
        return make_part(part.source, indices, axes)
