"""The one launch that a call made, in a form that can be repeated on other tensors."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from .._core import native
from .._core.shortcut import Launched

_SCRATCH_ALIGNMENT = 256
_call: Any = functools.partial.__call__
_get_address = torch.Tensor.data_ptr
_pack_layout = struct.Struct(f"4q{8 * (native.MAX_RANK - 4)}x" * 2).pack


class Record:
    """Raises LookupError if the launch cannot be repeated from the arguments alone."""

    def __init__(
        self, launch: Launched, tensors: list[torch.Tensor], growing: list[int], result: Any
    ) -> None:
        self._binary, self._device = launch.binary, launch.device
        self._is_tuple = isinstance(result, tuple)
        results = [] if result is None else list(result) if self._is_tuple else [result]
        outputs = [each.data_ptr() for each in launch.held[launch.given :]]
        new = [each for each in results if each.data_ptr() in outputs]
        self._allocators = [_make_allocator(x, x.shape, x.stride()) for x in new]
        self._results = [find_tensor(each, tensors + new) for each in results]
        sources = self._place(launch, tensors + new)
        if any(i < len(tensors) and i not in self._written for i in self._results):
            raise LookupError
        self._pick = itemgetter(*sources)

        # A growing tensor's layout can be replaced only if the kernel took it as it came.
        self._growing = [
            (3 * at + 2, source)
            for at, source in enumerate(sources)
            if source in growing and launch.held[at] is tensors[source]
        ]
        found = sorted(source for _, source in self._growing if tensors[source].ndim == 4)
        self.can_grow = bool(growing) and found == growing
        count, before = len(launch.held), native.DATA_OFFSET
        whole = struct.Struct(f"{before}sP{native.ARGUMENT.size - before - 8}s" * count)
        self._fields, self._pack_all = list(whole.unpack(launch.packed)), whole.pack
        self._pack_addresses = struct.Struct(f"{count}P").pack
        self._prepared = launch.device.prepare(launch.binary, launch.packed, count)

    def _place(self, launch: Launched, known: list[torch.Tensor]) -> list[int]:
        """For each of the kernel's arguments, its position among a repeat's addresses.

        Those are of the known tensors, then of the scalars, then of the outputs that nobody sees.
        """
        self._boxes = [each for each in launch.held if not isinstance(each, torch.Tensor)]
        self._scalars = [*map(ctypes.addressof, self._boxes)]
        self._written, self._offsets = list[int](), list[int]()
        sources, size = [], 0
        for at, value in enumerate(launch.held):
            if not isinstance(value, torch.Tensor):
                sources.append(len(known) + self._scalars.index(ctypes.addressof(value)))
            elif at < launch.given or value.data_ptr() in [x.data_ptr() for x in known]:
                sources.append(find_tensor(value, known))
                if at < launch.given and launch.get_name(at) in launch.binary.outputs:
                    self._written.append(sources[-1])
            else:
                sources.append(len(known) + len(self._scalars) + len(self._offsets))
                self._offsets.append(size)
                size += (
                    -(-value.untyped_storage().nbytes() // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
                )
        self._make_scratch = _make_allocator(known[0], (size // known[0].itemsize,), (1,))
        return sources

    def run(self, given: Sequence[torch.Tensor], has_grown: bool) -> Any:
        tensors = [*given, *map(_call, self._allocators)]
        addresses = [*map(_get_address, tensors), *self._scalars]
        if self._offsets:
            scratch = self._make_scratch()
            addresses += map(scratch.data_ptr().__add__, self._offsets)
        if self._prepared and not has_grown:
            self._prepared(self._pack_addresses(*self._pick(addresses)))
        else:
            fields = self._fields.copy()
            fields[1::3] = data = self._pick(addresses)
            for field, source in self._growing if has_grown else ():
                fields[field] = _pack_layout(*tensors[source].shape, *tensors[source].stride())
            self._device.run(self._binary, self._pack_all(*fields), len(data))
        for source in self._written:
            if not tensors[source].is_inference():
                torch.autograd.graph.increment_version(tensors[source])
        if self._is_tuple:
            return tuple([tensors[source] for source in self._results])
        return tensors[self._results[0]] if self._results else None


def _make_allocator(like: torch.Tensor, shape: Any, strides: Any) -> Callable[[], torch.Tensor]:
    """A method of an empty tensor has the least to parse."""
    return functools.partial(like.new_empty(0).new_empty_strided, tuple(shape), strides)


def find_tensor(tensor: torch.Tensor, known: Sequence[torch.Tensor]) -> int:
    """The position of the tensor itself, or else of one that starts where it does."""
    same = [i for i, each in enumerate(known) if each is tensor]
    alike = [i for i, each in enumerate(known) if each.data_ptr() == tensor.data_ptr() != 0]
    return (same or alike)[0]
