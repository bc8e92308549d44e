"""The specs of the MLA prolog's products, and their tiles. The kernels assert the byte counts."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import Target
from rtc_attn.ops.attention.decode_config import round_up

NOPE_DIMS = (64, 128, 192)
ROPE_DIMS = (32, 64)
DOWN_COLUMNS = 192
ROOM_FOR_NORMS = 8192  # bytes of shared memory, so that the up projection can start beside the kernel before it
FEW_TOKENS = 16


@dataclass(frozen=True)
class ProjectionShape:
    """The down projection has no heads, and both of its head sizes are 0."""

    dtype: Dtype  # of both operands: bf16, int8 or e4m3
    has_exponents: bool = False
    nope_dim: int = 0
    rope_dim: int = 0

    @property
    def columns(self) -> int:
        """Of a tile."""
        return round_up(self.nope_dim + self.rope_dim, 64) or DOWN_COLUMNS

    @property
    def step_depth(self) -> int:
        return 128 // self.dtype.itemsize


@dataclass(frozen=True)
class ProjectionSpec:
    target: Target
    shape: ProjectionShape
    tokens: int  # of a tile

    @property
    def is_hopper(self) -> bool:
        return _suits_hopper(self.target, self.shape) and self.tokens > FEW_TOKENS

    @property
    def kernel(self) -> str:
        return "project_hopper" if self.is_hopper else "project"

    @property
    def consumers(self) -> int:
        return min(self.tokens // 64, 2)

    @property
    def warps(self) -> int:
        return 4 + 4 * self.consumers if self.is_hopper else self._teams * self.shape.columns // 32

    @property
    def _teams(self) -> int:
        """With few tokens, one block a processor needs more warps than it has columns for."""
        return 2 if self.tokens == FEW_TOKENS and not self.target.is_amd else 1

    @property
    def _stage_bytes(self) -> int:
        row_bytes = round_up(self.shape.columns * self.shape.dtype.itemsize, 128)
        exponents = 4 * (self.tokens + self.shape.columns) if self.shape.has_exponents else 32
        return self.tokens * 128 + self.shape.step_depth * row_bytes + round_up(exponents, 128) * (not self.is_hopper)

    @property
    def _other_bytes(self) -> int:
        if self.is_hopper:
            return self.warps * 256
        scratch, second_team = 1024 if self.target.is_amd else 256, 2048 if self._teams == 2 else 64
        nope = max(self.tokens * self.shape.nope_dim * 2, 2048)
        return round_up(self.shape.columns // 32 * (scratch + second_team) + nope, 128)

    @property
    def stages(self) -> int:
        """AMD copies through registers, so a second hides nothing. With few tokens the up projection fills its ring
        while the norms run, and holds them up; for 8-bit weights a fourth stage costs more than it gains."""
        room = self.target.shared_bytes - self._other_bytes - ROOM_FOR_NORMS * (self.tokens <= 64)
        is_short = self.tokens == FEW_TOKENS and self.shape.dtype.itemsize == 1
        most = 6 if self.is_hopper else 3 if is_short else 4
        return 1 if self.target.is_amd else min(room // self._stage_bytes, most)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._other_bytes

    @property
    def label(self) -> str:
        s = self.shape
        way = f"up head={s.nope_dim}+{s.rope_dim}" if s.nope_dim else "down"
        return f"{self.kernel} {way} dtype={s.dtype}{' exponents' * s.has_exponents} tokens={self.tokens}"

    def constants(self) -> dict[str, int]:
        return {
            "kDtype": self.shape.dtype,
            "kHasExponents": self.shape.has_exponents,
            "kNopeDim": self.shape.nope_dim,
            "kRopeDim": self.shape.rope_dim,
            "kTileTokens": self.tokens,
            "kTileColumns": self.shape.columns,
            "kStepDepth": self.shape.step_depth,
            "kConsumers": self.consumers,
            "kStages": self.stages,
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
        }


def _suits_hopper(target: Target, shape: ProjectionShape) -> bool:
    return target.wgmma and shape.dtype is Dtype.bf16


def projection_specs(target: Target, shape: ProjectionShape) -> list[ProjectionSpec]:
    """Every kernel that some call with this shape may pick, by rising tile."""
    tiles = [32 if shape.has_exponents or (target.is_amd and shape.columns > 192) else 64]
    if _suits_hopper(target, shape):
        tiles += [128, 256] if shape.columns <= 192 else [128]
    return [ProjectionSpec(target, shape, tokens) for tokens in (FEW_TOKENS, *tiles)]
