"""Attention kernels for Hopper GPUs, compiled from a few lines of tile maths."""

from ._functions import (
    attention,
    attention_varlen,
    custom_attention_forward,
    decode,
    merge,
    quantize,
    scaled_dot_product_attention,
)
from ._kernel import Kernel, compile, load
from ._native import CompileError, CompileWarning, Error
from ._transformers import register_transformers

__all__ = [
    "CompileError",
    "CompileWarning",
    "Error",
    "Kernel",
    "attention",
    "attention_varlen",
    "compile",
    "custom_attention_forward",
    "decode",
    "load",
    "merge",
    "quantize",
    "register_transformers",
    "scaled_dot_product_attention",
]
