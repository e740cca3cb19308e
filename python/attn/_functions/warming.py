"""Compiles the kernels that a model will need, by making its calls on shapes alone."""

import concurrent.futures
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

from .._core import native, tensors
from .._core.errors import Error
from .._core.kernel import PathLike
from .._core.program import Call, Program, spell
from .._core.tensors import FRAMEWORK_NAMES
from . import engine
from .append import append, rotate
from .checks import FLOATS, FLOATS_8, check_flag, check_integer, describe
from .splitting import MOST_DECODE_QUERIES, check_split_size

_SCALES = ("q_scale", "k_scale", "v_scale")
_OPTIONS = ("scale", "window", "softcap", "alibi", "sinks", "mask", "split_size", *_SCALES)
_LONG = 4 * MOST_DECODE_QUERIES


@dataclasses.dataclass
class _Rehearsal:
    target: str
    is_latent: bool
    calls: list[Call] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Shape:
    """As much of a tensor as the functions look at."""

    rehearsal: _Rehearsal
    type: str
    shape: tuple[int, ...]

    dtype = property(lambda self: FRAMEWORK_NAMES[self.type])
    itemsize = property(lambda self: native.BYTES[self.type])
    ndim = property(lambda self: len(self.shape))
    __dlpack__ = None

    def reshape(self, *shape: int) -> "_Shape":
        return dataclasses.replace(self, shape=shape)

    def swapaxes(self, first: int, second: int) -> "_Shape":
        order = {first: second, second: first}
        return self.reshape(*[self.shape[order.get(i, i)] for i in range(len(self.shape))])

    def __getitem__(self, index: int | None) -> "_Shape":
        return self.reshape(*((1, *self.shape) if index is None else self.shape[1:]))


def _refuse(*arguments: object) -> NoReturn:
    raise Error("a shape holds no values")


class _Shapes(tensors.Framework):
    tensor_type = _Shape
    get_address = get_layout = make_allocator = convert = to_host = cast(Any, _refuse)

    def call(self, call: Call) -> list[Any] | None:
        first = call.values[0] if call.values else None
        if not isinstance(first, _Shape):
            return None
        first.rehearsal.calls.append(dataclasses.replace(call, settings=dict(call.settings)))
        return [first] * len(call.program.signature.outputs)

    def get_target(self, tensor: _Shape) -> str:
        return tensor.rehearsal.target

    def start_alike(self, first: _Shape, second: _Shape) -> bool:
        return first.rehearsal.is_latent


@functools.cache
def _add_framework() -> None:
    tensors.frameworks.append(_Shapes())


def _check_type(name: str, dtype: object) -> str:
    own = tensors.type_name(dtype) or spell(dtype)
    if own not in FLOATS + FLOATS_8:
        raise Error(
            f"'{name}' must be one of {', '.join(FLOATS + FLOATS_8)}, not {describe(dtype)}"
        )
    return own


def _list_calls(
    queries: _Shape, keys: _Shape, values: _Shape, is_paged: bool, options: dict[str, Any]
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each call with a name for its cubins. The queries are one token, and the caches one page."""
    make, call = functools.partial(_Shape, queries.rehearsal), functools.partial
    page, (heads, _), (_, e) = keys.shape[1], queries.shape, values.shape[::2]
    lengths, offsets, other_offsets = make("i32", (1,)), make("i32", (2,)), make("i32", (2,))
    cache: dict[str, Any] = {
        "lengths": lengths,
        "page_table": make("i32", (1, 1)) if is_paged else None,
    }
    caches = keys[None], values[None]
    rotary, has_qv, has_mask = options.pop("rotary"), options.pop("qv"), "mask" in options
    options.pop("mask", None)

    def attend(q: _Shape, k: _Shape, v: _Shape, has_out: bool = False, **named: Any) -> Any:
        result = q.reshape(*q.shape[:-1], e)
        out = dataclasses.replace(result, type="bf16" if q.itemsize == 1 else q.type)
        named.update(qv=result if has_qv else None, out=out if has_out else None)
        return engine.attend(q, k, v, **options, **named)

    for count in (*range(1, MOST_DECODE_QUERIES + 1), _LONG):
        q = queries.reshape(1, heads, count, queries.shape[1])
        name = f"decode_{count}" if count < _LONG else "prefill"
        yield name, call(attend, q, *caches, is_step=True, **cache)
    packed = queries.reshape(_LONG, *queries.shape)
    new = [make(queries.type, (_LONG, x.shape[0], x.shape[2])) for x in (keys, values)]
    for has_out, return_lse, tree in itertools.product(*[(False, True)] * 2, {False, has_mask}):
        mask = make("bool", (_LONG, 1)) if tree else None
        step = call(attend, packed, has_out=has_out, return_lse=return_lse, mask=mask)
        for longest in range(1, MOST_DECODE_QUERIES + 1):
            yield "mixed", call(step, *caches, cu_seqlens_q=offsets, longest=longest, **cache)
        if not (queries.rehearsal.is_latent or has_qv or keys.type != queries.type):
            for each in (offsets, other_offsets):
                yield "varlen", call(step, *new, cu_seqlens_q=offsets, cu_seqlens_k=each)

    unrounded = queries.type if queries.itemsize > 1 else "bf16"
    for name, own in (("k", caches[0]), ("v", caches[1]))[
        : 1 if queries.rehearsal.is_latent else 2
    ]:
        named: dict[str, Any] = {**cache, "scale": options.get(f"{name}_scale")}
        if rotary and name == "k":
            named["rotary"] = [make(rotary["type"], (page, rotary["angles"]))] * 2
            named["interleaved"] = rotary["interleaved"]
        token = make(unrounded, (1, own.shape[1], 1, own.shape[3]))
        yield f"append_{name}", call(append, own, token, **named)
        tokens = token.reshape(_LONG, own.shape[1], own.shape[3])
        yield f"append_{name}_packed", call(append, own, tokens, cu_seqlens=offsets, **named)
        if "rotary" in named:
            turn = call(rotate, rotary=named["rotary"], interleaved=named["interleaved"])
            yield "rotate", call(turn, token, lengths)
            yield "rotate_packed", call(turn, tokens, lengths, cu_seqlens=offsets)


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
    _add_framework()
    sizes = {"heads": heads, "key_heads": key_heads, "head_size": head_size}
    sizes |= {"value_size": head_size if value_size is None else value_size}
    sizes |= {"page_size": _LONG if page_size is None else page_size}
    heads, key_heads, d, e, page = [check_integer(name, size, 1) for name, size in sizes.items()]
    if not isinstance(arch, str | None):
        raise Error(f"'arch' must be a chip's name, such as 'sm_80', not {describe(arch)}")
    target = arch or tensors.frameworks[0].get_default_target() or native.get_default_arch()
    rehearsal = _Rehearsal((target or "sm_90a").removesuffix("a"), check_flag("latent", latent))
    make = functools.partial(_Shape, rehearsal)
    dtype = _check_type("dtype", dtype)
    cache_dtype = dtype if cache_dtype is None else _check_type("cache_dtype", cache_dtype)
    named: dict[str, Any] = {"causal": check_flag("causal", causal), "qv": qv, "rotary": None}
    for name, value in options.items():
        if name not in _OPTIONS:
            raise Error(
                f"warm_up has no option '{name}'; beside its keywords it has {', '.join(_OPTIONS)}"
            )
        if hasattr(value, "dtype") and hasattr(value, "__dlpack__"):
            own = tensors.type_name(value.dtype) or "i64"
            value = make(own, (heads,) if name in ("alibi", "sinks") else (1, 1))
        if value is not None:
            named[name] = check_split_size(value) if name == "split_size" else value
    if rotary is not None:
        if not isinstance(rotary, tuple | list) or not hasattr(cos := rotary[0], "shape"):
            raise Error(f"'rotary' takes a pair (cos, sin), not {describe(rotary)}")
        own = _check_type("rotary", cos.dtype)
        named["rotary"] = {"type": own, "angles": cos.shape[-1], "interleaved": interleaved}

    variants: dict[str, tuple[Program, dict[str, str]]] = {}
    keys, values = [make(cache_dtype, (key_heads, page, width)) for width in (d, e)]
    for label, call in _list_calls(
        make(dtype, (heads, d)), keys, values, page_size is not None, named
    ):
        call()
        for made in rehearsal.calls:
            arguments = dict(zip(made.names, made.values, strict=True))
            variant = made.program, made.program.infer_defines(arguments, made.settings)
            alike = [x for name, x in variants.items() if name.split(".")[0] == label]
            if variant not in alike:
                variants[f"{label}.{len(alike)}.cubin" if alike else f"{label}.cubin"] = variant
        rehearsal.calls.clear()

    def build(variant: tuple[Program, dict[str, str]]) -> bytes:
        return variant[0].get_binary(variant[1], native.Stage.CUBIN, rehearsal.target).text

    pool = concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        cubins = dict(zip(variants, pool.map(build, variants.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    if folder is not None:
        _write(folder, cubins)
    return [*cubins]
