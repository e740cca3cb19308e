"""The variants of a program that compute gradients, and the settings of a call that pick one."""

import enum
import os
from collections.abc import Mapping
from typing import NamedTuple

from .errors import Error

# Settings with a dot in their name are no compile-time parameters.
VARIANT, DETERMINISTIC = "grad.variant", "grad.deterministic"
_DEFAULT_WORKSPACE_MIB = 512


class Part(enum.IntEnum):
    """include/attn/Gradient/Options.h has the same numbers, and says what they mean."""

    WHOLE = 0
    FORWARD = 1
    BACKWARD = 2


class Gradient(NamedTuple):
    part: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    deterministic: bool = False
    workspace_bytes: int = _DEFAULT_WORKSPACE_MIB << 20

    def spell(self) -> str:
        names = [" ".join(self.inputs), " ".join(self.outputs)]
        numbers = [str(int(self.deterministic)), str(self.workspace_bytes)]
        return "/".join([str(int(self.part)), *names, *numbers])


def find_gradient(settings: Mapping[str, object]) -> Gradient | None:
    if VARIANT not in settings:
        return None
    part, inputs, outputs, is_fixed, *workspace = str(settings[VARIANT]).split("/")
    names = tuple(inputs.split()), tuple(outputs.split())
    return Gradient(int(part), *names, is_fixed == "1", *map(int, workspace))


def get_workspace_bytes() -> int:
    """The most that a backward pass may take for tiles that it keeps."""
    text = os.environ.get("ATTN_WORKSPACE_MIB")
    if not text:
        return _DEFAULT_WORKSPACE_MIB << 20
    if not text.strip().isdecimal() or int(text) >= 2**32:
        raise Error(f"ATTN_WORKSPACE_MIB must be a whole number of MiB below 2^32, not {text!r}")
    return int(text) << 20
