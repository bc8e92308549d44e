"""Other libraries' signatures and conventions, on our kernels."""

from rtc_attn.compat import aiter

__all__ = ["aiter"]
