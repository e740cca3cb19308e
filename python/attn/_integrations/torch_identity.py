"""Keeps what torch.compile cached with one build of attn from being used with another.

A cached graph holds the number and layout of a kernel's outputs and saved values, which depend on
the compiler. The operator's arguments cannot tell the builds apart, since stored graphs fix them.
"""

import hashlib
import sys
from typing import Any

from .._core import native

# Taken now, since the files may be replaced while this process still runs their old code.
_FILES = [
    (str(path), path.stat().st_size, path.stat().st_mtime_ns)
    for path in [native.LIBRARY, *sorted(native.PACKAGE.rglob("*.py"))]
    if path.exists()
]
IDENTITY = hashlib.sha256(repr(_FILES).encode()).hexdigest()
_NAME = "torch.ops.attn.launch"


def join_cache_key(name: str = _NAME) -> None:
    """Is due whenever a call is traced, which comes before its graph is looked up."""
    config: Any = sys.modules.get("torch._inductor.config")
    # PyTorch's table of versions for operators, which is part of each key.
    if config and (versions := config.unsafe_marked_cacheable_functions).get(name) != IDENTITY:
        config.unsafe_marked_cacheable_functions = {**versions, name: IDENTITY}


def leave_cache_key(name: str) -> None:
    config: Any = sys.modules["torch._inductor.config"]
    versions = config.unsafe_marked_cacheable_functions
    config.unsafe_marked_cacheable_functions = {x: versions[x] for x in versions if x != name}
