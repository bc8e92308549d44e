"""Other libraries' signatures and conventions, on our kernels."""

from rtc_attn.compat import aiter, flash_attn, flash_attn_2, flash_mla, paddle, torch_npu
from rtc_attn.compat.alias import alias_flash_attn

__all__ = ["aiter", "alias_flash_attn", "flash_attn", "flash_attn_2", "flash_mla", "paddle", "torch_npu"]
