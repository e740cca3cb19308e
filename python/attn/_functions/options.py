"""Turns the options of the attention functions into the arguments of their kernels."""

import math
from collections.abc import Mapping
from typing import Any

from .._core.errors import Error
from .._core.gradient import DETERMINISTIC
from .._core.program import Program
from .._core.tensors import Tensor, find_framework, get_framework, type_name
from . import shipped
from .checks import FLOATS, FLOATS_8, check_flag, check_integer, check_real, check_tensor, describe

Window = tuple[int | None, int | None]
# A number, or an f32 tensor with one value or one for each head.
Scale = float | Tensor | None
FARTHEST = 2**31 - 1
WIDEST = 1024
# A cap and its reciprocal are both scales, which the softmax multiplies by log2(e).
_SMALLEST_CAP, _LARGEST_CAP = 1e-37, 1e37


def choose_order(deterministic: bool) -> dict[str, object]:
    """The first settings of a call."""
    is_fixed = deterministic is not False and check_flag("deterministic", deterministic)
    return {DETERMINISTIC: True} if is_fixed else {}


class Options:
    """In every layout, heads are the second axis and channels the last."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rank: int,
        aliases: Mapping[str, str],
        deterministic: bool,
    ) -> None:
        self.settings = choose_order(deterministic)
        self._aliases = aliases
        framework = find_framework(q)
        kind = framework.tensor_type if framework else ()
        if framework and isinstance(k, kind) and isinstance(v, kind):
            q, k, v = framework.autocast(q, k, v)
        if not (isinstance(k, kind) and isinstance(v, kind) and q.ndim == k.ndim == v.ndim == rank):
            q, k, v = self._check_operands({"q": q, "k": k, "v": v}, rank)
        self.q, self.k, self.v = q, k, v
        self.arguments: dict[str, Any] = {"q": q, "k": k, "v": v}

    def _check_operands(self, operands: Mapping[str, Any], rank: int | None) -> list[Tensor]:
        """The kernel refuses all this too, so a sound call need not pay for it."""
        tensors: list[Tensor] = []
        for name in "qkv":
            types = _get_fitting_types(tensors[0]) if tensors else FLOATS + FLOATS_8
            alias = self._aliases.get(name, name)
            tensors.append(check_tensor(alias, operands[name], rank, types))
            if not 0 < (width := tensors[-1].shape[-1]) <= WIDEST:
                raise Error(f"'{alias}' has heads of {width} channels, not 1 to {WIDEST}")
        return tensors

    def set_scores(
        self,
        causal: bool,
        scale: float | None,
        window: Window | None = None,
        softcap: float | None = None,
    ) -> None:
        self.settings["CAUSAL"] = causal
        if scale is not None:
            self.arguments["scale"] = check_real(self._aliases.get("scale", "scale"), scale)
        if window is not None:
            if not isinstance(window, tuple | list) or len(window) != 2:
                raise Error(f"'window' takes a pair (left, right), not {describe(window)}")
            for name, bound in (("left", window[0]), ("right", window[1])):
                if bound is not None:
                    self.arguments[name] = min(check_integer("window", bound, 0), FARTHEST)
            if causal:
                self.arguments.pop("right", None)
        if softcap is not None:
            self.arguments["softcap"] = min(check_real("softcap", softcap), _LARGEST_CAP)
            if softcap < _SMALLEST_CAP:
                raise Error(f"'softcap' must be positive, or None for no cap, not {softcap}")

    def set_diagonal(self, diagonal: int | None) -> None:
        """Lets query i see the keys up to i + diagonal."""
        if diagonal is None:
            return
        right = diagonal + self.q.shape[2] - self.k.shape[2]
        if get_framework("q", self.q).is_surely(right == 0):
            self.settings["CAUSAL"] = True
        else:
            self.arguments["right"] = right

    def set_heads(self, alibi: Tensor | None, sinks: Tensor | None) -> None:
        for name, value in (("alibi", alibi), ("sinks", sinks)):
            if value is not None:
                self.arguments[name] = values = check_tensor(name, value, 1, ("f32",))
                if values.shape[0] != self.q.shape[1]:
                    raise Error(
                        f"'{name}' needs one value for each head: {self.q.shape[1]}, "
                        f"not {values.shape[0]}"
                    )

    def set_scales(self, q_scale: Scale, k_scale: Scale, v_scale: Scale) -> None:
        for owner, scale in (("q", q_scale), ("k", k_scale), ("v", v_scale)):
            if scale is not None:
                self._set_scale(f"{owner}_scale", self.arguments[owner], scale)

    def _set_scale(self, name: str, tensor: Tensor, scale: Scale) -> None:
        if tensor.itemsize != 1:
            raise Error(f"'{name}' is for an FP8 tensor, but that tensor holds {tensor.dtype}")
        if hasattr(scale, "__dlpack__"):
            self.arguments[name] = values = check_tensor(name, scale, None, ("f32",)).reshape(-1)
            if values.shape[0] != 1 and values.shape[0] != tensor.shape[1]:
                raise Error(f"'{name}' needs one value, or one for each head of its tensor")
        elif name == "v_scale":
            self.arguments["gain"] = check_real(name, scale)
        else:
            so_far = self.arguments.get("scale", 1 / math.sqrt(tensor.shape[-1]))
            self.arguments["scale"] = check_real(name, so_far * check_real(name, scale))

    def set_cache(self, lengths: Tensor | None, page_table: Tensor | None) -> None:
        if lengths is not None:
            self.arguments["lengths"] = check_tensor("lengths", lengths, 1, ("i32",))
        if page_table is not None:
            self.arguments["page_table"] = check_tensor("page_table", page_table, 2, ("i32",))
            if self.k.shape[2] == 0:
                raise Error("with 'page_table', a cache's page size must be 1 or more")
            self.settings["PAGE"] = int(self.k.shape[2])

    def run(self, program: Program) -> list[Tensor]:
        try:
            return shipped.run(program, self.arguments, self.settings, self._aliases)
        except Error as error:
            failure = error
        self._check_operands(self.arguments, None)
        raise failure


def _get_fitting_types(q: Tensor) -> tuple[str, ...]:
    """The types that keys and values may have under these queries."""
    own = type_name(q.dtype)
    return (*[each for each in FLOATS if each == own], *FLOATS_8)
