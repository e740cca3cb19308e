"""Compiles the kernels that a model will need, by making its calls on shapes alone."""

import concurrent.futures
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._core import native, tensors
from .._core.errors import Error
from .._core.kernel import PathLike
from .._core.program import Program, spell
from . import engine
from .append import append, rotate
from .checks import FLOATS, FLOATS_8, check_flag, check_integer, describe
from .options import FARTHEST
from .rehearsal import Rehearsal, Shape, add_framework
from .splitting import MOST_DECODE_QUERIES, check_split_size

Calling = Callable[[], Any]
Variant = tuple[Program, dict[str, str]]
_SCALES = ("q_scale", "k_scale", "v_scale")
_OPTIONS = ("scale", "window", "softcap", "alibi", "sinks", "mask", "split_size", *_SCALES)
_LONG = 4 * MOST_DECODE_QUERIES


def _check_type(name: str, dtype: object) -> str:
    own = tensors.type_name(dtype) or spell(dtype)
    if own not in FLOATS + FLOATS_8:
        raise Error(
            f"'{name}' must be one of {', '.join(FLOATS + FLOATS_8)}, not {describe(dtype)}"
        )
    return own


@dataclasses.dataclass
class _Layer:
    """Its methods give each call that it may make, with a name for that call's cubins."""

    rehearsal: Rehearsal
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    page_size: int | None
    dtype: str
    cache_dtype: str
    has_qv: bool
    # Keywords of attention, and of the rotation if there is one.
    options: dict[str, Any]
    rotation: dict[str, Any]

    def _make(self, dtype: str, *shape: int) -> Shape:
        return Shape(self.rehearsal, dtype, shape)

    def _open_cache(self) -> tuple[Shape, Shape, dict[str, Any]]:
        outer = self.cache_dtype, 1, self.key_heads, self.page_size or _LONG
        table = self._make("i32", 1, 1) if self.page_size else None
        named = {"lengths": self._make("i32", 1), "page_table": table}
        return self._make(*outer, self.head_size), self._make(*outer, self.value_size), named

    def _attend(self, outer: tuple[int, ...], k: Shape, v: Shape, **named: Any) -> Calling:
        q, qv = [self._make(self.dtype, *outer, x) for x in (self.head_size, self.value_size)]
        if named.pop("has_out", False):
            named["out"] = self._make(self._get_wide_type(), *qv.shape)
        named = {**self.options, "qv": qv if self.has_qv else None, **named}
        return functools.partial(engine.attend, q, k, v, **named)

    def _get_wide_type(self) -> str:
        return self.dtype if self.dtype in FLOATS else "bf16"

    def list_batched(self) -> Iterator[tuple[str, Calling]]:
        k, v, cache = self._open_cache()
        for count in (*range(1, MOST_DECODE_QUERIES + 1), _LONG):
            call = self._attend((1, self.heads, count), k, v, is_step=True, mask=None, **cache)
            yield f"decode_{count}" if count < _LONG else "prefill", call

    def list_packed(self) -> Iterator[tuple[str, Calling]]:
        k, v, cache = self._open_cache()
        offsets, outer = self._make("i32", 2), (_LONG, self.heads)
        keys, values = [self._make(self.dtype, _LONG, self.key_heads, x.shape[3]) for x in (k, v)]
        unscaled = {} if self.cache_dtype == self.dtype else {"k_scale": None, "v_scale": None}
        masks = [None, self._make("bool", _LONG, 1)] if "mask" in self.options else [None]
        for has_out, return_lse, mask in itertools.product((False, True), (False, True), masks):
            named: dict[str, Any] = {"has_out": has_out, "return_lse": return_lse, "mask": mask}
            named["cu_seqlens_q"] = offsets
            for longest in range(1, MOST_DECODE_QUERIES + 1):
                yield "mixed", self._attend(outer, k, v, longest=longest, **cache, **named)
            # A latent model's prefill on packed keys has heads of another shape.
            if not (self.rehearsal.is_latent or self.has_qv):
                for own in (offsets, self._make("i32", 2)):
                    named |= {"cu_seqlens_k": own, **unscaled}
                    yield "varlen", self._attend(outer, keys, values, **named)

    def list_appends(self) -> Iterator[tuple[str, Calling]]:
        k, v, cache = self._open_cache()
        wide, offsets = self._get_wide_type(), self._make("i32", 2)
        for name, own in {"k": k, **({} if self.rehearsal.is_latent else {"v": v})}.items():
            rotation = self.rotation if name == "k" else {}
            named = {**cache, **rotation, "scale": self.options.get(f"{name}_scale")}
            for ending, new, cu_seqlens in (
                ("", self._make(wide, 1, self.key_heads, 1, own.shape[3]), None),
                ("_packed", self._make(wide, _LONG, self.key_heads, own.shape[3]), offsets),
            ):
                call = functools.partial(append, own, new, cu_seqlens=cu_seqlens, **named)
                yield f"append_{name}{ending}", call
                if rotation:
                    call = functools.partial(rotate, new, cache["lengths"], **rotation)
                    yield f"rotate{ending}", functools.partial(call, cu_seqlens=cu_seqlens)


def _read_options(rehearsal: Rehearsal, heads: int, options: Mapping[str, Any]) -> dict[str, Any]:
    named = {}
    for name, value in options.items():
        if name not in _OPTIONS:
            known = ", ".join(_OPTIONS)
            raise Error(f"warm_up has no option '{name}'; beside its keywords it has {known}")
        if hasattr(value, "dtype") and hasattr(value, "__dlpack__"):
            shape = (heads,) if name in ("alibi", "sinks") else (1, 1)
            value = Shape(rehearsal, tensors.type_name(value.dtype) or "i64", shape)
        if value is not None:
            named[name] = check_split_size(value) if name == "split_size" else value
    return named


def _read_rotation(rehearsal: Rehearsal, rotary: Any, interleaved: bool) -> dict[str, Any]:
    if rotary is None:
        return {}
    if not isinstance(rotary, tuple | list) or not rotary or not hasattr(rotary[0], "shape"):
        raise Error(f"'rotary' takes a pair (cos, sin), not {describe(rotary)}")
    table = Shape(
        rehearsal, _check_type("rotary", rotary[0].dtype), (FARTHEST, rotary[0].shape[-1])
    )
    return {"rotary": (table, table), "interleaved": interleaved}


def _list_variants(layer: _Layer) -> dict[str, Variant]:
    """By the names of their files."""
    by_label: dict[str, list[Variant]] = {}
    for label, call in (*layer.list_batched(), *layer.list_packed(), *layer.list_appends()):
        call()
        for made in layer.rehearsal.calls:
            arguments = dict(zip(made.names, made.values, strict=True))
            variant = made.program, made.program.infer_defines(arguments, made.settings)
            if variant not in by_label.setdefault(label, []):
                by_label[label].append(variant)
        layer.rehearsal.calls.clear()
    return {
        f"{label}.{i}.cubin" if i else f"{label}.cubin": variant
        for label, variants in by_label.items()
        for i, variant in enumerate(variants)
    }


def _write(folder: PathLike, cubins: Mapping[str, bytes]) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name, cubin in cubins.items():
                Path(scratch, name).write_bytes(cubin)
            for name in cubins:
                os.replace(Path(scratch, name), Path(folder, name))
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None


def warm_up(
    heads: int,
    key_heads: int,
    head_size: int,
    *,
    dtype: object = "bf16",
    cache_dtype: object = None,
    value_size: int | None = None,
    page_size: int | None = None,
    latent: bool = False,
    qv: bool = False,
    causal: bool = True,
    rotary: Sequence[Any] | None = None,
    interleaved: bool = False,
    arch: str | None = None,
    folder: PathLike | None = None,
    **options: Any,
) -> list[str]:
    """Compiles into the cache what a layer of this shape needs for serving, and names those cubins.

    It needs no GPU. `options` are those that the calls will have, such as `window`, `softcap`,
    `sinks` or `k_scale`, and of a tensor only the type counts. With `latent` the values are a view
    of the keys, and with `qv` the calls are those of `attn.flash3` that have one. `arch` names the
    GPU, which is by default the first one that PyTorch has, or else sm_90a. With `folder`, the
    cubins are also written there.
    """
    add_framework()
    if not isinstance(arch, str | None):
        raise Error(f"'arch' must be a chip's name, such as 'sm_80', not {describe(arch)}")
    target = arch or tensors.frameworks[0].get_default_target() or native.get_default_arch()
    rehearsal = Rehearsal((target or "sm_90a").removesuffix("a"), check_flag("latent", latent))
    layer = _Layer(
        rehearsal,
        check_integer("heads", heads, 1),
        check_integer("key_heads", key_heads, 1),
        check_integer("head_size", head_size, 1),
        check_integer("value_size", head_size if value_size is None else value_size, 1),
        None if page_size is None else check_integer("page_size", page_size, 1),
        _check_type("dtype", dtype),
        _check_type("cache_dtype", dtype if cache_dtype is None else cache_dtype),
        check_flag("qv", qv),
        {"causal": check_flag("causal", causal), **_read_options(rehearsal, heads, options)},
        _read_rotation(rehearsal, rotary, interleaved),
    )
    variants = _list_variants(layer)

    def build(variant: Variant) -> bytes:
        return variant[0].get_binary(variant[1], native.Stage.CUBIN, rehearsal.target).text

    pool = concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        cubins = dict(zip(variants, pool.map(build, variants.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    if folder is not None:
        _write(folder, cubins)
    return [*cubins]
