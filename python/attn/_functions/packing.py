"""What becomes of packed tokens that belong to no sequence."""

import math
from collections.abc import Mapping
from typing import Any

from .._core.program import FILL
from .._core.tensors import Tensor, get_framework

_EMPTY = {f"o{FILL}": 0.0, f"lse{FILL}": -math.inf}


def choose_clearing(
    arguments: Mapping[str, Any], tokens: Tensor, out: Tensor | None, needs_lse: bool
) -> dict[str, object]:
    """The settings by which they read as rows that see no key. A given `out` keeps its own."""
    if out is not None:
        return {"CLEARS": True, "KEEPS": True} if needs_lse else {"CLEARS": False}
    if get_framework("q", tokens).can_write([*arguments.values()]):
        return {"CLEARS": True}
    # The steps that clear would hide from the backward pass that each key has one owner.
    return {"CLEARS": False, **_EMPTY}
