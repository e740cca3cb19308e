"""What the package raises, and how it warns."""

import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + "/"


class Error(RuntimeError):
    """A kernel could not be loaded or called. The message names the cause."""


class CompileError(Error):
    """A kernel's source is wrong. The message shows the line."""


class CompileWarning(UserWarning):
    """A kernel compiled, but part of it is slow or looks mistaken. The message shows the line."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
