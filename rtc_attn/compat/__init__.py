"""Other libraries' signatures and conventions, on our kernels."""

from rtc_attn.compat import aiter, flash_attn, flash_mla, paddle, torch_npu

__all__ = ["aiter", "flash_attn", "flash_mla", "paddle", "torch_npu"]
