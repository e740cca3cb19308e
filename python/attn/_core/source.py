"""All that a kernel is made from, as one value that can be hashed, saved and restored."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping

from .errors import Error
from .gradient import Gradient

VERSION = 1
_OPTIONAL = ("arch", "tunings")


def name_variant(defines: Mapping[str, str], target: str, gradient: Gradient | None) -> str:
    """Is the same for all gradients that have the same kernels."""
    own = gradient and [sorted(gradient.inputs), gradient.deterministic, gradient.workspace_bytes]
    return json.dumps([defines, target, own], sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Source:
    path: str = ""
    text: str = ""
    kernel: str = ""
    schedule: str = ""
    tuning: str = ""
    # The contents of the imports and of the tuning file, by path.
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    defines: dict[str, str] = dataclasses.field(default_factory=dict)
    # In base 64, in place of all the above.
    cubin: str = ""
    # The chip whose code to generate, if not that of the tensors' GPU.
    arch: str = ""
    # The contents of a tuning file for each variant that has its own, by `name_variant`.
    tunings: dict[str, str] = dataclasses.field(default_factory=dict)

    def encode(self) -> str:
        """The text by which a traced graph names a kernel. docs/formats.md has the format."""
        fields = {
            key: x for key, x in dataclasses.asdict(self).items() if x or key not in _OPTIONAL
        }
        packed = zlib.compress(json.dumps(fields, sort_keys=True).encode())
        return f"attn{VERSION}:{base64.b64encode(packed).decode()}"

    @staticmethod
    def decode(key: str) -> "Source":
        head, _, body = key.partition(":")
        try:
            if head == f"attn{VERSION}":
                return Source(**json.loads(zlib.decompress(base64.b64decode(body))))
        except (TypeError, ValueError, zlib.error):
            pass
        raise Error(
            f"this graph names a kernel as '{key[:20]}', which is damaged or from another "
            "version of attn; trace or export it again"
        )
