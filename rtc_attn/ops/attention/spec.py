"""What the specs of the decode, prefill and MLA kernels have in common."""

import abc
from dataclasses import dataclass
from typing import Any

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.jit.spec import Spec
from rtc_attn.ops.attention.variant.header import variant_headers


@dataclass(frozen=True)
class Tiles:
    """How a kernel divides a chip's shared memory and registers. The kernel asserts the byte count."""

    rows: int  # (token, head) pairs
    keys: int
    warps: int
    shared_bytes: int
    constants: dict[str, int]  # that only this kernel has
    blocks_per_sm: int = 1


class AttentionSpec(Spec):
    shape: Any  # with a dtype, a kv_dtype, a v_dim and a variant

    @property
    @abc.abstractmethod
    def tiles(self) -> Tiles: ...

    @property
    def warps(self) -> int:
        return self.tiles.warps

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes

    def constants(self) -> dict[str, int]:
        of_shape = {"kDtype": self.shape.dtype, "kKvDtype": self.shape.kv_dtype, "kValueDim": self.shape.v_dim}
        of_tiles = {"kTileKeys": self.tiles.keys, "kWarps": self.warps, "kSharedBytes": self.shared_bytes}
        return of_shape | of_tiles | self.tiles.constants

    def headers(self) -> dict[str, str]:
        return variant_headers(self.shape.variant)


def dtype_option(dtype: Dtype, kv_dtype: Dtype) -> str:
    """The `--dtype` of `rtc-attn compile` that covers a q and a cache of these types."""
    q_dtype = dtype if dtype in FLOAT16S else Dtype.bf16  # which brings the kernels of an 8-bit q along
    return f"--dtype {q_dtype}" if q_dtype is kv_dtype else f"--dtype {q_dtype},{kv_dtype}"
