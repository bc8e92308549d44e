"""What a compiled kernel takes of a chip, as its compiler tells it."""

from __future__ import annotations

import re
from typing import NamedTuple

from rtc_attn.core.targets import Target, Vendor
from rtc_attn.jit.cache import Entry

_PTXAS_REPORT = (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes smem")
_AMD_METADATA = (b".vgpr_count", b".private_segment_fixed_size", b".group_segment_fixed_size")


class Resources(NamedTuple):
    registers: int
    spilled: int  # bytes
    static_shared_bytes: int


def resources_of(entry: Entry, target: Target) -> Resources:
    if target.vendor is Vendor.amd:
        return Resources(*(_packed_integer(entry.code, key) for key in _AMD_METADATA))
    matches = (re.search(pattern, entry.about["log"]) for pattern in _PTXAS_REPORT)
    return Resources(*(int(match[1]) if match else 0 for match in matches))  # ptxas leaves out a zero


def _packed_integer(code: bytes, key: bytes) -> int:
    """The value of a key in a MessagePack map: one byte below 128, or a tag from 0xcc and then 1, 2, 4 or 8 bytes."""
    at = code.index(bytes([0xA0 + len(key)]) + key) + 1 + len(key)
    return code[at] if code[at] < 0x80 else int.from_bytes(code[at + 1 : at + 1 + 2 ** (code[at] - 0xCC)], "big")
