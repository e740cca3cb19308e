"""Repeats a call of an attention function from a record of its one launch.

A call is recorded if its kernel read nothing but views of the arguments, and it returned nothing
but views of the outputs. The runtime still checks each repeat; if it objects, the function runs.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from .._core.debugging import detecting
from .._core.errors import Error
from .._core.program import MAX_PLANS
from .._core.shortcut import Launched, witness
from .torch_learning import LearningRecord
from .torch_record import Record
from .torch_watching import is_special, is_transformed, is_watched

_PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_PLAIN_VALUES = frozenset([bool, int, float, type(None)])
# The axis whose length may change, by an argument's position or name.
_GROWING_AXES: dict[object, int] = {1: 2, 2: 2, "mask": 3, "bias": 3}
_MOST_LAYOUTS = 16

Test = Callable[..., bool]


class Shortcut(NamedTuple):
    fits: Test
    fits_grown: Test | None
    # If a tensor needs a gradient, whether gradients were on.
    is_learning: bool | None
    record: Record | LearningRecord


def make_test(tensors: Sequence[torch.Tensor], axes: Sequence[int | None]) -> Test:
    """torch.compile's own. It covers types, devices, layouts and lazy negation."""
    sizes, strides = [], []
    for x, axis in zip(tensors, axes, strict=True):
        sizes.append([None if i == axis else size for i, size in enumerate(x.shape)])
        strides.append([None if axis else stride for stride in x.stride()])
    make = torch._C._dynamo.guards.TensorGuards
    test: Test = make(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return test


def _find_aliases(tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
    """Which tensors start where an earlier one does, and whether their strides agree too."""
    addresses = [x.data_ptr() for x in tensors]
    pairs = [(i, first) for i, x in enumerate(addresses) if (first := addresses.index(x)) < i]
    return tuple([(i, j, tensors[i].stride() == tensors[j].stride()) for i, j in pairs])


class Form:
    """All calls of a function whose arguments have these names and types."""

    def __init__(self, grows: bool, names: list[object], kinds: Sequence[type]) -> None:
        self.are_tensors = [kind in _PLAIN_TENSORS for kind in kinds]
        self.are_values = [kind in _PLAIN_VALUES for kind in kinds]
        known = _PLAIN_TENSORS | _PLAIN_VALUES | {tuple}
        self.is_plain = any(self.are_tensors) and {*kinds} <= known
        self.has_tuples = tuple in kinds
        axes = _GROWING_AXES if grows else {}
        self._axes = [axes.get(name) for name in compress([*names, *kinds], self.are_tensors)]
        # By the first tensor's shape and the other arguments.
        self.shortcuts: dict[object, list[Shortcut]] = {}

    def record(self, key: object, call: Callable[[], Any], tensors: list[torch.Tensor]) -> Any:
        outer, witness.launches = witness.launches, (launches := list[Launched | None]())
        try:
            result = call()
        finally:
            witness.launches = outer if outer is None else outer + launches
        if len(launches) != 1 or launches[0] is None:
            return result
        if len(self.shortcuts) >= MAX_PLANS:
            self.shortcuts.clear()
        is_learning = torch.is_grad_enabled() if any(x.requires_grad for x in tensors) else None
        with contextlib.suppress(LookupError):
            growing = [i for i, axis in enumerate(self._axes) if axis]
            record = (
                LearningRecord(launches[0], tensors, result, functools.partial(_repeat_back, {}))
                if is_learning
                else Record(launches[0], tensors, growing, result)
            )
            shortcut = Shortcut(
                make_test(tensors, [None] * len(tensors)),
                make_test(tensors, self._axes) if record.can_grow else None,
                is_learning,
                record,
            )
            self.shortcuts[key] = [shortcut, *self.shortcuts.get(key, ())[:_MOST_LAYOUTS]]
        return result


forms: dict[object, Form] = {}
_MISSED = object()


def _find_form(
    forms: dict[object, Form], function: object, grows: bool, count: int, named: Any, values: Any
) -> Form:
    name = (function, *map(type, values), *named)
    if name not in forms:
        forms[name] = Form(grows, [*range(count), *named], [*map(type, values)])
    return forms[name]


def _take(shortcuts: Sequence[Shortcut], tensors: list[torch.Tensor]) -> Any:
    for fits, fits_grown, is_learning, record in shortcuts:
        if is_learning is not None and is_learning != torch.is_grad_enabled():
            continue
        has_grown = not fits(*tensors)
        if has_grown and not (fits_grown and fits_grown(*tensors)):
            continue
        try:
            return record.run(tensors, has_grown)
        except Error:
            break
    return _MISSED


def _is_plain(given: Sequence[torch.Tensor]) -> bool:
    return not any(is_special(x) or x.layout != torch.strided or x.is_nested for x in given)


def _repeat_back(forms: dict[object, Form], function: Callable[..., Any], values: Any) -> Any:
    """Each record has its own `forms`, which go when it does."""
    if torch.is_grad_enabled() or is_watched() or is_transformed():
        return function(*values)
    return repeat(function, False, values, {}, forms)


def repeat(
    function: Callable[..., Any],
    grows: bool,
    inputs: Any,
    named: dict[str, Any],
    own: dict[object, Form] | None = None,
) -> Any:
    """For a call that nothing traces or transforms. It uses its `own` forms, if it has any."""
    known = forms if own is None else own
    values = (*inputs, *named.values()) if named else inputs
    form = known.get((function, *map(type, values), *named))
    form = form or _find_form(known, function, grows, len(inputs), named, values)
    if form.has_tuples:
        # Their lengths and their items go last. A list stands for one within another.
        tuples = [each for each in values if type(each) is tuple]
        items = [[] if type(x) is tuple else x for each in tuples for x in each]
        values = (*values, *map(len, tuples), *items)
        form = _find_form(known, function, grows, len(inputs), named, values)
    if not form.is_plain or detecting:
        return function(*inputs, **named)
    tensors = [*compress(values, form.are_tensors)]
    try:
        key = (tensors[0].shape, *compress(values, form.are_values))
    except RuntimeError:
        # A nested tensor has no shape.
        key = (None,)
    if torch._C._is_any_autocast_enabled():
        key += (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
    if (result := _take(form.shortcuts.get(key, ()), tensors)) is not _MISSED:
        return result
    if not _is_plain(tensors):
        return function(*inputs, **named)
    # Such a record serves only calls with the same aliases, and a test takes no tensor twice.
    if aliases := _find_aliases(tensors):
        seen = [any(x is y for y in tensors[:i]) for i, x in enumerate(tensors)]
        if torch.is_grad_enabled() and any(x.requires_grad for x in compress(tensors, seen)):
            return function(*inputs, **named)
        tensors = [x.detach() if twice else x for x, twice in zip(tensors, seen, strict=True)]
        key += (aliases,)
        if (result := _take(form.shortcuts.get(key, ()), tensors)) is not _MISSED:
            return result
    return form.record(key, lambda: function(*inputs, **named), tensors)
