"""Turns the options of the attention functions into the arguments of their kernels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._core.errors import Error
from .._core.gradient import DETERMINISTIC
from .._core.program import Program
from .._core.tensors import Tensor, find_framework, get_framework, type_name
from . import shipped
from .checks import (
    FLOATS,
    FLOATS_8,
    check_flag,
    check_indices,
    check_integer,
    check_real,
    check_tensor,
    describe,
)
from .packing import choose_clearing

Window = tuple[int | None, int | None]
# A number, or an f32 tensor that broadcasts to (batch, heads).
Scale = float | Tensor | None
FARTHEST = 2**31 - 1
WIDEST = 1024
# A cap and its reciprocal are both scales, which the softmax multiplies by log2(e).
_SMALLEST_CAP, _LARGEST_CAP = 1e-37, 1e37


def check_scales(name: str, scales: Tensor, batch: int, heads: int, is_packed: bool) -> Tensor:
    """Gives them the axes (batch, heads), of which either may be 1.

    What an axis means follows from the rank alone, never from sizes that happen to agree. Beyond
    two axes they line up with the tensor that they scale, with one token and one channel.
    """
    scales = check_tensor(name, scales, None, ("f32",))
    shape = tuple(scales.shape)
    outer, rest = (1, 1, *shape)[-2:], shape[:0]
    if len(shape) == 3 and is_packed:
        outer, rest = (1, shape[1]), shape[::2]
    elif len(shape) > 2:
        outer, rest = (1, *shape)[-4:-2], shape[:-4] + shape[-2:]
    if outer[0] not in (1, batch) or outer[1] not in (1, heads) or any(x != 1 for x in rest):
        raise Error(
            f"'{name}' has the shape {list(shape)}, but needs one value, one for each head of its "
            f"tensor, or a shape that broadcasts to (batch, heads), {[batch, heads]}"
        )
    return scales if len(shape) == 2 else scales.reshape(outer)


def choose_order(deterministic: bool) -> dict[str, object]:
    """The first settings of a call."""
    is_fixed = deterministic is not False and check_flag("deterministic", deterministic)
    return {DETERMINISTIC: True} if is_fixed else {}


class Options:
    """Heads are always the second axis, and channels the last. `ranks` are those of q and k."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ranks: tuple[int, int],
        aliases: Mapping[str, str],
        deterministic: bool,
    ) -> None:
        self.settings = choose_order(deterministic)
        self._aliases = aliases
        framework = find_framework(q)
        kind = framework.tensor_type if framework else ()
        if framework and isinstance(k, kind) and isinstance(v, kind):
            q, k, v = framework.autocast(q, k, v)
        is_native = isinstance(k, kind) and isinstance(v, kind)
        if not (is_native and (q.ndim, k.ndim) == ranks and k.ndim == v.ndim):
            q, k, v = self._check_operands({"q": q, "k": k, "v": v}, ranks)
        self.q, self.k, self.v = q, k, v
        self.arguments: dict[str, Any] = {"q": q, "k": k, "v": v}
        self.batch = q.shape[0]

    def _check_operands(
        self, operands: Mapping[str, Any], ranks: Sequence[int | None]
    ) -> list[Tensor]:
        """The kernel refuses all this too, so a sound call need not pay for it."""
        tensors: list[Tensor] = []
        for name in "qkv":
            types = _get_fitting_types(tensors[0]) if tensors else FLOATS + FLOATS_8
            alias = self._aliases.get(name, name)
            tensors.append(check_tensor(alias, operands[name], ranks[name != "q"], types))
            if not 0 < (width := tensors[-1].shape[-1]) <= WIDEST:
                raise Error(f"'{alias}' has heads of {width} channels, not 1 to {WIDEST}")
        return tensors

    def set_offsets(self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None) -> None:
        """Comes first, since it says how many sequences there are."""
        self.set_integers("cu_seqlens_q", cu_seqlens_q, 1)
        self.batch = self.arguments["cu_seqlens_q"].shape[0] - 1
        is_even = get_framework("q", self.q).is_surely(self.q.shape[0] == self.k.shape[0])
        if cu_seqlens_k is not None and not (is_even and cu_seqlens_k is cu_seqlens_q):
            self.set_integers("cu_seqlens_k", cu_seqlens_k, 1)

    def set_scores(
        self,
        causal: bool,
        scale: Scale,
        window: Window | None = None,
        softcap: float | None = None,
    ) -> None:
        self.settings["CAUSAL"], name = causal, self._aliases.get("scale", "scale")
        if hasattr(scale, "__dlpack__"):
            self.arguments["scale"] = 1.0
            self.arguments["q_scale"] = self._check_scales(name, scale, self.q)
        elif scale is not None:
            self.arguments["scale"] = check_real(name, scale)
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

    def _check_scales(self, name: str, scales: Tensor, tensor: Tensor) -> Tensor:
        return check_scales(name, scales, self.batch, tensor.shape[1], tensor.ndim == 3)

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
        if alibi is not None:
            name = self._aliases.get("alibi", "alibi")
            alibi = check_tensor(name, alibi, None, ("f32",))
            is_batched = alibi.ndim == 2 and alibi.shape == (self.batch, self.q.shape[1])
            self.arguments["alibi"] = alibi if is_batched else self._check_heads(name, alibi)[None]
        if sinks is not None:
            self.arguments["sinks"] = self._check_heads("sinks", sinks, FLOATS)

    def _check_heads(self, name: str, values: Tensor, types: Sequence[str] = ("f32",)) -> Tensor:
        values = check_tensor(name, values, 1, types)
        if values.shape[0] != self.q.shape[1]:
            raise Error(
                f"'{name}' needs one value for each head: {self.q.shape[1]}, not {values.shape[0]}"
            )
        return values

    def set_scales(self, q_scale: Scale, k_scale: Scale, v_scale: Scale) -> None:
        for owner, scale in (("q", q_scale), ("k", k_scale), ("v", v_scale)):
            if scale is not None:
                self._set_scale(f"{owner}_scale", self.arguments[owner], scale)

    def _set_scale(self, name: str, tensor: Tensor, scale: Scale) -> None:
        if tensor.itemsize != 1:
            raise Error(f"'{name}' is for an FP8 tensor, but that tensor holds {tensor.dtype}")
        if hasattr(scale, "__dlpack__"):
            scales = self._check_scales(name, scale, tensor)
            earlier = self.arguments.get(name)
            self.arguments[name] = scales if earlier is None else earlier * scales
        elif name == "v_scale":
            self.arguments["gain"] = check_real(name, scale)
        else:
            so_far = self.arguments.get("scale", 1 / math.sqrt(tensor.shape[-1]))
            self.arguments["scale"] = check_real(name, so_far * check_real(name, scale))

    def set_accumulation(self, fast_accumulation: bool) -> None:
        if check_flag("fast_accumulation", fast_accumulation) and self.q.itemsize == 1:
            self.settings["FAST"] = True

    def set_cache(
        self,
        lengths: Tensor | None,
        page_table: Tensor | None,
        starts: Tensor | None = None,
        batch_indices: Tensor | None = None,
    ) -> None:
        vectors = {"lengths": lengths, "starts": starts, "batch_indices": batch_indices}
        for name, vector in vectors.items():
            if vector is not None:
                self.set_integers(name, vector, 1)
        if page_table is not None:
            self.set_integers("page_table", page_table, 2)
            self.settings["PAGE"] = check_pages(self.k, batch_indices)

    def set_integers(self, name: str, tensor: Tensor, rank: int) -> None:
        self.arguments[name] = check_indices(self._aliases.get(name, name), tensor, rank)

    def set_tree(self, mask: Tensor | None) -> None:
        """For packed queries."""
        if mask is not None:
            mask = self.arguments["tree"] = check_tensor("mask", mask, 2, ("bool",))
            if mask.shape[0] != self.q.shape[0]:
                raise Error(f"'mask' needs a row for each of {self.q.shape[0]} tokens")

    def set_second_query(self, qv: Tensor) -> None:
        """Comes before the scales, since it changes the default of `scale`."""
        qv = check_tensor("qv", qv, self.q.ndim, FLOATS)
        if qv.shape != (*self.q.shape[:-1], self.v.shape[-1]) or self.v.itemsize == 1:
            raise Error("'qv' needs the tokens and heads of 'q', and the channels of 16-bit values")
        self.arguments["qv"] = qv
        self.arguments.setdefault("scale", 1 / math.sqrt(self.q.shape[-1] + qv.shape[-1]))

    def set_matrices(self, mask: Tensor | None, bias: Tensor | None) -> None:
        """Comes after `set_cache`."""
        for name, matrix, types in (("mask", mask, ("bool",)), ("bias", bias, FLOATS)):
            if matrix is not None:
                self.set_matrix(name, self._check_matrix(name, matrix, types), self.q.shape[:2])

    def _check_matrix(self, name: str, matrix: Tensor, types: tuple[str, ...]) -> Tensor:
        given = matrix = check_tensor(name, matrix, None, types)
        if matrix.ndim < 4:
            matrix = matrix[(None,) * (4 - matrix.ndim)]
        keys = self.k.shape[2]
        if "PAGE" in self.settings:
            room = keys * self.arguments["page_table"].shape[1]
            keys = room if matrix.shape[3] == 1 else matrix.shape[3]
        scores = (*self.q.shape[:3], keys)
        if matrix.ndim > 4 or any(matrix.shape[i] not in (1, scores[i]) for i in range(4)):
            raise Error(
                f"'{name}' has the shape {list(given.shape)}, "
                f"which does not broadcast to the scores, {list(scores)}"
            )
        if matrix.shape[3] == keys:
            return matrix
        return get_framework(name, matrix).module.broadcast_to(matrix, (*matrix.shape[:3], keys))

    def set_matrix(self, name: str, matrix: Tensor, outer: Sequence[int]) -> None:
        """`outer` has the batch and heads that the kernel counts."""
        self.arguments[name] = matrix
        self.settings[f"{name.upper()}_SHARED"] = (
            (1 if matrix.shape[0] != outer[0] else 0)
            + (2 if matrix.shape[1] != outer[1] else 0)
            + (4 if matrix.shape[2] == 1 else 0)
        )

    def set_dropout(self, p: float, seed: Tensor | None = None) -> None:
        """By default the seed comes from PyTorch's generator."""
        if not 0 <= p <= 1:
            raise Error(f"'dropout_p' must lie from 0 to 1, not {p}")
        if p > 0:
            framework: Any = get_framework("q", self.q)
            seed = framework.draw_seed(self.q.device) if seed is None else seed
            self.arguments.update(seed=seed, p=p, gain=1 / (1 - p) if p < 1 else 0.0)

    def set_clearing(self, out: Tensor | None, needs_lse: bool) -> None:
        """For packed queries. Comes last, since it asks whether any argument learns."""
        self.settings.update(choose_clearing(self.arguments, self.q, out, needs_lse))

    def check_out(self, out: Tensor) -> Tensor:
        out = check_tensor("out", out, None, FLOATS)
        if out.shape != (shape := (*self.q.shape[:-1], self.v.shape[-1])):
            raise Error(f"'out' has the shape {list(out.shape)}, but must be {list(shape)}")
        return out

    def run(self, program: Program, o: Tensor | None = None, lse: Tensor = None) -> list[Tensor]:
        """Writes the outputs that are given, and allocates the others."""
        written = {name: each for name, each in (("o", o), ("lse", lse)) if each is not None}
        aliases = {**self._aliases, "o": "out", "tree": "mask"}
        try:
            arguments = {**self.arguments, **written}
            return shipped.run(program, arguments, self.settings, aliases, tuple(written))
        except Error as error:
            failure = error
        self._check_operands(self.arguments, (None, None))
        raise failure


def check_pages(cache: Tensor, batch_indices: Tensor | None) -> int:
    """The size of a page."""
    if batch_indices is not None:
        raise Error("give 'page_table' or 'batch_indices', but not both")
    if cache.shape[2] == 0:
        raise Error("with 'page_table', a cache's page size must be 1 or more")
    return int(cache.shape[2])


def _get_fitting_types(q: Tensor) -> tuple[str, ...]:
    """The types that keys and values may have under these queries."""
    own = type_name(q.dtype)
    return (*[each for each in FLOATS if each == own], *FLOATS_8)
