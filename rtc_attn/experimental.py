"""Attention variants, written as C++ expressions and compiled into the kernels."""

from rtc_attn.ops.attention.variant import Variant

__all__ = ["Variant"]
