"""Turns the options of the attention functions into arguments and parameters of options.attn."""

import math
from typing import Any

from . import _kernel
from ._native import Error
from ._tensors import Tensor, adopt, is_array

Window = tuple[int | None, int | None]
# A number, or an f32 tensor with one value or one for each head.
Scale = float | Tensor | None
_FARTHEST = 2**31 - 1


class Options:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        scale: float | None,
        window: Window | None = None,
        softcap: float | None = None,
        alibi: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
            raise Error(f"'window' takes a pair (left, right), not {window}")
        left, right = window or (None, None)
        if (left is not None and left < 0) or (right is not None and right < 0):
            raise Error(
                f"'window' takes distances of 0 or more, or None for no bound, not {window}"
            )
        if softcap is not None and not 0 < softcap < math.inf:
            raise Error(f"'softcap' must be positive and finite, or None for no cap, not {softcap}")
        self.arguments: dict[str, Any] = {"q": q, "k": k, "v": v}
        self.defines: dict[str, object] = {"RIGHT": False}
        if scale is not None:
            self.arguments["scale"] = scale
        if left is not None:
            self._add("LEFT", "left", min(left, _FARTHEST))
        if causal or right is not None:
            self._add("RIGHT", "right", 0 if causal or right is None else min(right, _FARTHEST))
        if softcap is not None:
            self._add("CAP", "cap", softcap)
        if alibi is not None:
            self._add("ALIBI", "slopes", adopt(alibi))
        if sinks is not None:
            self._add("SINKS", "sinks", adopt(sinks))

    def _add(self, flag: str, name: str, value: object) -> None:
        self.defines[flag] = True
        self.arguments[name] = value

    def add_scales(self, q_scale: Scale, k_scale: Scale, v_scale: Scale) -> None:
        for name, scale in (("q", q_scale), ("k", k_scale), ("v", v_scale)):
            if scale is None:
                continue
            tensor = self.arguments[name]
            if tensor.itemsize != 1:
                raise Error(
                    f"'{name}_scale' is for an FP8 tensor, but '{name}' holds {tensor.dtype}"
                )
            if is_array(scale):
                self._add(f"{name.upper()}S", f"{name}_scale", adopt(scale).reshape(-1))
            elif name == "v":
                self.arguments["gain"] = scale
            else:
                self.arguments["scale"] = (
                    self.arguments.get("scale", tensor.shape[-1] ** -0.5) * scale
                )

    def add_cache(self, lengths: Tensor | None, page_table: Tensor | None) -> None:
        if lengths is not None:
            self._add("LENGTHS", "lengths", adopt(lengths))
        if page_table is not None:
            cache = self.arguments["k"]
            if cache.ndim != 4 or cache.shape[2] == 0:
                raise Error(
                    "a paged cache is (pages, heads, page size, D), with a page size of 1 or more"
                )
            self.arguments["page_table"] = adopt(page_table)
            self.defines["PAGE"] = int(cache.shape[2])

    def run(self, kernel: str) -> list[Tensor]:
        names, values = tuple(self.arguments), tuple(self.arguments.values())
        return _kernel.call(f"options:{kernel}", names, values, self.defines)
