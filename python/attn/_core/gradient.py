"""The variants of a program that compute gradients, and the settings of a call that pick one."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

# Settings with a dot in their name are no compile-time parameters.
VARIANT, DETERMINISTIC = "grad.variant", "grad.deterministic"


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

    def spell(self) -> str:
        names = [" ".join(self.inputs), " ".join(self.outputs)]
        return "/".join([str(int(self.part)), *names, str(int(self.deterministic))])


def find_gradient(settings: Mapping[str, object]) -> Gradient | None:
    if VARIANT not in settings:
        return None
    part, inputs, outputs, deterministic = str(settings[VARIANT]).split("/")
    return Gradient(int(part), tuple(inputs.split()), tuple(outputs.split()), deterministic == "1")
