"""Runs a score or mask function on stand-ins, apart from whatever else traces the caller."""

import contextlib
import numbers
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

from .._core.errors import Error
from .flex_aten import NeedsValue, Translator, capture, flatten, map_tensors
from .flex_symbols import COLS, LEARNED, POSITION, ROWS, SCORE, Lines, Symbol, refuse
from .flex_tensors import Memory
from .torch_operator import is_tracing
from .torch_watching import is_transformed, is_watched

# A trace is made anew if one of these answers changes.
_WITHOUT_SIZES = {"device", "dim", "dtype", "is_floating_point", "ndim"}
_LAYOUT = _WITHOUT_SIZES | {"__len__", "numel", "shape", "size"}
_NUMBERS = (bool, int, float)
_OF_A_NUMBER = ("as_tensor", "scalar_tensor", "tensor")
_OF_A_SHAPE = ("full", "ones", "zeros")
_RANDOM = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson|\w*dropout")
_IN_PLACE = re.compile(r"\w*[^_]_|__setitem__|__i(?!n)\w+")
# These would read a stand-in's memory, and no operator would show it.
_READERS = {"__array__", "__dlpack__", "apply_", "data_ptr", "map_", "numpy", "tolist"}
_READERS |= {"__deepcopy__", "__reduce_ex__", "__set__", "storage", "untyped_storage"}
_CONVERSIONS = ("__bool__", "__complex__", "__float__", "__index__", "__int__", "item")
_CONSTRUCTORS = ("as_tensor", "asarray", "new", "new_tensor", "tensor")


def subscript(tensor: torch.Tensor, key: Any) -> Any:
    """`tensor[key]` as under vmap. Elsewhere, PyTorch makes a number of an index with no axes."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(
        isinstance(x, torch.Tensor) and x.ndim == 0 and x.dtype != torch.bool for x in items
    ):
        return tensor[key]
    named = len([x for x in items if x is not None and x is not Ellipsis])
    if named > tensor.ndim:
        raise IndexError(f"{named} indices for a tensor of {tensor.ndim} axes")
    plain: list[Any] = []
    indices: list[Any] = []
    for x in items:
        plain.append(slice(None) if isinstance(x, torch.Tensor) else x)
        if isinstance(x, torch.Tensor):
            indices.append(x)
        elif x is Ellipsis:
            indices += [None] * (tensor.ndim - named)
        elif x is None or isinstance(x, slice):
            indices.append(None)
        elif isinstance(x, bool) or not isinstance(x, int | torch.SymInt):
            raise IndexError(
                f"a {type(x).__name__} as an index beside a position; make it a tensor"
            )
    if not all(isinstance(x, torch.Tensor) for x in items):
        tensor = tensor[tuple(plain)]
    return torch.ops.aten.index.Tensor(tensor, indices)


@contextlib.contextmanager
def _hidden() -> Iterator[None]:
    """A checkpoint or a graph that saw work on stand-ins would expect it on each call."""
    with contextlib.ExitStack() as stack:
        if is_tracing():
            stack.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())
            torch._C._set_tracing_state(None)
        stack.enter_context(_disable_current_modes())
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(no_python_dispatcher())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C.DisableTorchFunction())
        yield


@contextlib.contextmanager
def _unguarded() -> Iterator[None]:
    """The same, where only the guard below can be watching."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


class _Guard(TorchDispatchMode):
    """TorchScript, C++ and a nested vmap go around a trace, and would compute with its 1s."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_dispatch__(self, op: Any, _: Any, inputs: Any = (), named: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if any(map(self._memory.holds, flatten([inputs, [*(named or {}).values()]]))):
                refuse(f"cannot follow '{op.overloadpacket}' inside vmap, TorchScript or C++")
        return op(*inputs, **(named or {}))


class Trace(torch.overrides.TorchFunctionMode):
    """While it is entered, work on its stand-ins becomes source. Other work runs as it stands."""

    def __init__(self, device: Any, is_learning: bool) -> None:
        super().__init__()
        self.lines = Lines()
        # Whether the result may hold more of the captured tensors than their layout.
        self.has_seen_work = False
        # Whether it may hold their sizes.
        self.has_seen_sizes = False
        self._device, self._is_grad_enabled = device, torch.is_grad_enabled()
        self._memory = Memory(self.lines)
        self._translator = Translator(self._memory)
        self._level = torch._C._functorch.maybe_current_level()
        self._own: dict[int, torch.Tensor] = {}
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}
        is_seen = is_watched() or is_transformed() or torch._C._is_any_autocast_enabled()
        self._hide = _hidden if is_seen else _unguarded
        self._guard = _Guard(self._memory)
        uses = ROWS | COLS | SCORE | LEARNED * is_learning
        self.score = Symbol(self.lines, "score", float, uses)
        axes = [("b", 0), ("h", 0), ("rows", ROWS), ("cols.T", COLS)]
        self.indices = [Symbol(self.lines, text, int, uses, POSITION) for text, uses in axes]

    def __enter__(self) -> None:
        super().__enter__()
        self._guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._guard.__exit__(*error)
        super().__exit__(*error)

    def make_arguments(self) -> list[torch.Tensor]:
        """A score and its four indices. Each function gets its own, since it may write to them."""
        with self._hide():
            made = [self._memory.make([self.score], (), torch.float32)]
            made += [self._memory.make([x], (), torch.int64) for x in self.indices]
        self._own |= {id(x): x for x in made}
        return made

    def take(self, function: str, result: Any, kind: type) -> Symbol:
        """What one of the user's functions returned."""
        with self._hide():
            for tensor, version in self._versions.values():
                if tensor._version != version:
                    raise Error(f"'{function}' writes to a tensor that it has read for each score")
            if isinstance(result, torch.Tensor) and result.numel() == 1:
                self.has_seen_sizes |= result.ndim > 0
                return self._memory.read(self._stand_in(result))[0].as_kind(kind)
            if isinstance(result, numbers.Real):
                return self.lines.lift(kind(result))
        raise Error(f"'{function}' must return one value for each score")

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._own:
            return tensor
        if not tensor.is_inference():
            self._versions.setdefault(id(tensor), (tensor, tensor._version))
        return capture(tensor)

    def _varies(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._own and not self._memory.is_literal(tensor)

    def _are_positions(self, key: Any) -> bool:
        with self._hide():
            return all(self._varies(x) and x.ndim == 0 for x in flatten([key]))

    def __torch_function__(self, function: Any, _: Any, inputs: Any = (), named: Any = None) -> Any:
        named, name = named or {}, getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        function = subscript if function is torch.Tensor.__getitem__ else function
        tensors = [x for x in flatten([inputs, [*named.values()]]) if isinstance(x, torch.Tensor)]
        own = [x for x in tensors if id(x) in self._own]
        if _RANDOM.fullmatch(name) and not own:
            refuse(f"cannot translate '{name}'")
        if name not in _WITHOUT_SIZES and any(x.ndim for x in tensors):
            self.has_seen_sizes |= name != "__getitem__" or not self._are_positions(inputs[1])
        if torch._C._functorch.maybe_current_level() != self._level and own:
            refuse(f"cannot follow '{name}' inside vmap or grad")
        if own and name == "device":
            return self._device or torch.device("cpu")
        if own or _makes_a_number(name, inputs):
            with self._hide():
                if (
                    len(own) == len(tensors)
                    or any(map(self._varies, own))
                    or (tensors[0] is own[0] and _IN_PLACE.fullmatch(name))
                ):
                    return self._translate(function, name, inputs, named, own)
            device = next(x.device for x in tensors if id(x) not in self._own)
            inputs, named = map_tensors(lambda x: self._make_real(x, device), (inputs, named))
        self.has_seen_work |= name not in _LAYOUT
        return function(*inputs, **named)

    def _make_real(self, tensor: torch.Tensor, device: Any) -> torch.Tensor:
        if id(tensor) not in self._own:
            return tensor
        with self._hide():
            values, dtype = tensor.tolist(), tensor.dtype
        if isinstance(values, list):
            return torch.tensor(values, dtype=dtype, device=device)
        return torch.full((), values, dtype=dtype, device=device)

    def _translate(self, function: Any, name: str, inputs: Any, named: Any, own: Any) -> Any:
        if name in ("__repr__", "__format__"):
            return "tensor(<traced>)"
        if name in _READERS or name in _CONVERSIONS or name in _CONSTRUCTORS:
            self._check_unread(name, inputs, named, own)
            if name in ("tolist", "numpy", "__array__"):
                return function(*inputs, **named)
        if isinstance(function, torch._ops.HigherOrderOperator):
            refuse(f"cannot translate '{name}'")
        if name == "inner" and not named and [x.ndim for x in inputs] == [1, 1]:
            function = torch.dot
        if "device" in named or not own:
            named = named | {"device": "cpu"}
        inputs, named = map_tensors(self._stand_in, (inputs, named))
        try:
            with self._translator:
                result = function(*inputs, **named)
        except NeedsValue:
            refuse(f"cannot translate '{name}' here, where it needs a Python number")
        except Error:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            refuse(f"cannot run '{name}', nor could PyTorch: {error}")
        for x in flatten([result]):
            if isinstance(x, torch.Tensor):
                self._own[id(x)] = x
                self._check_gradient(x)
        return result

    def _check_unread(self, name: str, inputs: Any, named: Any, own: Any) -> None:
        if name in _CONSTRUCTORS:
            own = flatten([x for x in (*inputs, *named.values()) if isinstance(x, list | tuple)])
        if not any(map(self._varies, own)):
            return
        if name == "__bool__":
            refuse("cannot branch on a score or an index; use torch.where, & and |")
        if name in _CONVERSIONS:
            refuse("cannot make a Python number of a score or an index; use PyTorch's functions")
        advice = "; use torch.stack" if name in _CONSTRUCTORS else ""
        refuse(f"cannot translate '{name}' of a score or an index{advice}")

    def _check_gradient(self, result: torch.Tensor) -> None:
        if not self._is_grad_enabled or torch.is_grad_enabled():
            return
        if result.is_floating_point() and any(x.uses & LEARNED for x in self._memory.read(result)):
            refuse(
                "derives its own gradients, so it cannot follow no_grad() or an autograd.Function;"
                " use detach()"
            )


def _makes_a_number(name: str, inputs: Any) -> bool:
    """Such a tensor becomes a literal, which the compiler can reason about."""
    if name in _OF_A_NUMBER:
        return len(inputs) == 1 and type(inputs[0]) in _NUMBERS
    return name in _OF_A_SHAPE and len(inputs) > 0 and inputs[0] in ((), [])
