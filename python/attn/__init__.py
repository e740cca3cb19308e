"""Attention kernels for NVIDIA GPUs, compiled from a few lines of tile maths."""

from . import _integrations, flash, flash3, language, linear
from ._core.debugging import detect_nan
from ._core.decorator import kernel
from ._core.errors import CompileError, CompileWarning, Error
from ._core.kernel import Kernel, compile, load
from ._core.native import GALLERY as gallery
from ._functions.append import append, rotate
from ._functions.attention import attention, attention_varlen, custom_attention_forward, decode
from ._functions.backward import attention_backward
from ._functions.merge import merge
from ._functions.sparse import sparse_attention
from ._functions.top import top_keys
from ._functions.warming import warm_up
from ._integrations.flex import flex_attention, flex_kernel
from ._integrations.quantize import quantize
from ._integrations.sdpa import register_torch, scaled_dot_product_attention
from ._integrations.transformers import register_transformers

__all__ = [
    "CompileError",
    "CompileWarning",
    "Error",
    "Kernel",
    "append",
    "attention",
    "attention_backward",
    "attention_varlen",
    "compile",
    "custom_attention_forward",
    "decode",
    "detect_nan",
    "flash",
    "flash3",
    "flex_attention",
    "flex_kernel",
    "gallery",
    "kernel",
    "language",
    "linear",
    "load",
    "merge",
    "quantize",
    "register_torch",
    "register_transformers",
    "rotate",
    "scaled_dot_product_attention",
    "sparse_attention",
    "top_keys",
    "warm_up",
]

_integrations.attach()
