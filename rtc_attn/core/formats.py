"""The packed cache formats, whose rows of bytes hold values together with their own scales."""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

from rtc_attn.core.dtypes import Dtype


class GroupRule(enum.IntEnum):
    """How a group of channels gets its scale from its largest finite magnitude, `amax`."""

    power_of_two = 0  # FlashMLA's: the next one from max(amax / 448, SMALLEST_POWER_SCALE)
    fitted = 1  # Ascend's for e4m3: amax / 448, or 1 for zeros
    clipped = 2  # Ascend's for int8: limit / 127, where limit = max(amax, SMALLEST_CLIPPED_AMAX) * clip_ratio
    nvfp4 = 3  # as in core/nvfp4.py. The latent part is then bytes of two channels each


class Field(NamedTuple):
    offset: int  # in bytes
    length: int  # in elements
    dtype: Dtype


@dataclass(frozen=True, kw_only=True)
class KvFormat:
    name: str  # as `kv_format` gives it
    row_bytes: int
    latent: Field
    rope: Field
    scales: Field  # one for each group of latent channels
    group_size: int
    rule: GroupRule
    scales_at_page_end: bool = False  # a page holds its rows up to `scales.offset`, and then the rest of each

    @property
    def latent_dim(self) -> int:
        return self.latent.length * (2 if self.rule is GroupRule.nvfp4 else 1)

    @property
    def head_dim(self) -> int:
        return self.latent_dim + self.rope.length


PACKED_V_DIM = 512  # in every format, a value is a key's first so many channels

_ASCEND = KvFormat(
    name="ascend_656",
    row_bytes=656,
    latent=Field(0, 512, Dtype.fp8_e4m3),
    rope=Field(512, 64, Dtype.bf16),
    scales=Field(640, 4, Dtype.fp32),
    group_size=128,
    rule=GroupRule.fitted,
)
# Rows of one name differ in their latent dtype. A cache of that dtype picks its row, and any other the first.
KV_FORMATS = (
    KvFormat(
        name="flashmla_656",
        row_bytes=656,
        latent=Field(0, 512, Dtype.fp8_e4m3),
        rope=Field(528, 64, Dtype.bf16),
        scales=Field(512, 4, Dtype.fp32),
        group_size=128,
        rule=GroupRule.power_of_two,
    ),
    KvFormat(
        name="flashmla_584",
        row_bytes=584,
        latent=Field(0, 448, Dtype.fp8_e4m3),
        rope=Field(448, 64, Dtype.bf16),
        scales=Field(576, 8, Dtype.uint8),
        group_size=64,
        rule=GroupRule.power_of_two,
        scales_at_page_end=True,
    ),
    # DeepSeek V4.1 quantises the rope channels too, so they count as latent ones.
    KvFormat(
        name="flashmla_528",
        row_bytes=528,
        latent=Field(0, 512, Dtype.fp8_e4m3),
        rope=Field(512, 0, Dtype.fp8_e4m3),
        scales=Field(512, 16, Dtype.uint8),
        group_size=32,
        rule=GroupRule.power_of_two,
    ),
    KvFormat(
        name="flashmla_288",
        row_bytes=288,
        latent=Field(0, 256, Dtype.uint8),
        rope=Field(256, 0, Dtype.fp8_e4m3),
        scales=Field(256, 32, Dtype.fp8_e4m3),
        group_size=16,
        rule=GroupRule.nvfp4,
    ),
    _ASCEND,
    replace(_ASCEND, latent=Field(0, 512, Dtype.int8), rule=GroupRule.clipped),
)
PACKED_ROW_BYTES = {row.name: row.row_bytes for row in KV_FORMATS}


def find_format(name: object, dtype: Dtype | None = None) -> KvFormat | None:
    """The packed format of that name, if there is one, for a cache of `dtype`."""
    rows = [row for row in KV_FORMATS if isinstance(name, str) and row.name == name]
    return next((row for row in rows if row.latent.dtype is dtype), rows[0]) if rows else None
