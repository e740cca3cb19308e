"""A kernel with all its parameters set: a cubin, or just a program to interpret."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import Error
from .native import ARGUMENT, MAX_RANK, Stage, check, library, pack_argument

WORKSPACE = "attn_workspace"


class Binary:
    def __init__(self, *, cubin: bytes | None = None, description: bytes = b"") -> None:
        self._free = library().attn_kernel_free
        self.handle = ctypes.c_void_p()
        if cubin is None:
            check(library().attnLoadDescription(description, ctypes.byref(self.handle)))
        else:
            check(library().attn_kernel_load(cubin, len(cubin), ctypes.byref(self.handle)))
        self.description: dict[str, Any] = json.loads(
            library().attn_kernel_description(self.handle)
        )
        arguments = self.description["arguments"]
        self.arguments: dict[str, dict[str, Any]] = {each["name"]: each for each in arguments}
        self.outputs: list[str] = [each["name"] for each in arguments if each["output"]]
        self.results = [name for name in self.outputs if name != WORKSPACE]
        temporaries = self.description.get("temporaries")
        self.can_forgo_workspace = bool(temporaries and all("optional" in t for t in temporaries))
        # Version 1 has a single launch.
        launches = self.description.get("launches", [self.description.get("launch", {})])
        copied = {each["argument"] for launch in launches for each in launch.get("tensor_maps", [])}
        copied.update(*[launch.get("aligned", []) for launch in launches])
        self.aligned = {name for i, name in enumerate(self.arguments) if i in copied}
        self._names = {name: ctypes.create_string_buffer(name.encode()) for name in self.arguments}
        # What the compiler wrote, if it went beyond the description.
        self.text = cubin or b""
        # The parameters that it was compiled for, how far, and for which GPU.
        self.origin: tuple[Mapping[str, str], Stage, str] = {}, Stage.CUBIN, ""

    def spell_signature(self) -> str:
        def spell(names: Sequence[str]) -> str:
            parts = []
            for name in names:
                dtype, shape = self.arguments[name]["type"], self.arguments[name]["shape"]
                parts.append(f"{name}: {dtype}" + f"[{', '.join(map(str, shape))}]" * bool(shape))
            return ", ".join(parts)

        inputs = [name for name in self.arguments if name not in self.outputs]
        return f"{self.description['name']}({spell(inputs)}) -> ({spell(self.results)})"

    def has_sizes_from_scalars(self) -> bool:
        """Whether a shape can change while those of all inputs stay."""
        reads_scalar: list[bool] = []
        for step in self.description["code"]:
            reads_scalar.append(
                step["op"] == "scalar" or any(reads_scalar[i] for i in step["operands"])
            )
        return any(reads_scalar[s["value"]] for s in self.description["sizes"] if "value" in s)

    def check_new(self, name: str) -> None:
        """For an output that the caller has not given."""
        if self.arguments[name].get("updated"):
            raise Error(f"the kernel updates '{name}' in place, so pass it as {name}=...")

    def address_of_name(self, name: str) -> int:
        if name not in self._names:
            raise Error(f"'{self.description['name']}' has no argument '{name}'")
        return ctypes.addressof(self._names[name])

    def describe_output(
        self, name: str, inputs: Sequence[bytes]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides that an output takes with these packed inputs."""
        output = ctypes.create_string_buffer(
            pack_argument(self.address_of_name(name), "bool", 0, (), ())
        )
        check(
            library().attn_kernel_describe_output(
                self.handle, b"".join(inputs), len(inputs), output
            )
        )
        _, _, rank, _, *numbers = ARGUMENT.unpack_from(output)
        return tuple(numbers[:rank]), tuple(numbers[MAX_RANK : MAX_RANK + rank])

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._free(self.handle)
