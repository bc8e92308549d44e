"""Attention variants, written as Python functions or in C++, and compiled into the kernels."""

from rtc_attn.ops.attention.variant.api import Variant

__all__ = ["Variant"]
