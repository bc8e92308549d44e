"""The specs of the MLA prolog's GEMMs, and their tiles. The kernels assert the byte counts."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import round_up
from rtc_attn.core.targets import Target
from rtc_attn.errors import listed
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags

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

    def specs(self, target: Target) -> list[ProjectionSpec]:
        """By rising tile."""
        is_tight = target.warp_size == 64 and self.columns > 192  # the warps' scratch then leaves too little of 64 KB
        tiles = [32 if self.has_exponents or is_tight else 64]
        if _suits_hopper(target, self):
            tiles += [128, 256] if self.columns <= 192 else [128]
        return [ProjectionSpec(target, self, tokens) for tokens in (FEW_TOKENS, *tiles)]

    def warm_options(self) -> str:
        weights = "mxfp8" if self.has_exponents else self.dtype
        if not self.nope_dim:
            return f"--weight-dtype {weights}"
        down = "" if self.dtype is Dtype.bf16 else "bf16,"  # an 8-bit up projection may follow a 16-bit down one
        return f"--prolog {self.nope_dim}+{self.rope_dim} --weight-dtype {down}{weights}"

    def record_fields(self) -> dict[str, object]:
        dims = {"nope_dim": self.nope_dim, "rope_dim": self.rope_dim}
        return {"dtype": self.dtype.name, "has_exponents": self.has_exponents, **dims}

    @staticmethod
    def from_record(line: RecordLine) -> ProjectionShape:
        dtype = line.dtype("dtype", tuple(dict.fromkeys(shape.dtype for shape in WEIGHT_FORMATS.values())))
        has_exponents = line.members.get("has_exponents")
        if type(has_exponents) is not bool or ProjectionShape(dtype, has_exponents) not in WEIGHT_FORMATS.values():
            raise ValueError(
                f'"has_exponents" is {has_exponents!r}; it needs false, or true with a "dtype" of fp8_e4m3'
            )
        nope_dim, rope_dim = line.size("nope_dim", least=0), line.size("rope_dim", least=0)
        if (nope_dim or rope_dim) and not (nope_dim in NOPE_DIMS and rope_dim in ROPE_DIMS):
            raise ValueError(
                f'"nope_dim" and "rope_dim" are {nope_dim} and {rope_dim}; '
                f"they need {listed(NOPE_DIMS)} and {listed(ROPE_DIMS)}, or both 0"
            )
        return ProjectionShape(dtype, has_exponents, nope_dim, rope_dim)


# The ways to store the prolog's weights, by their names on the command line, as shapes of the down projection.
WEIGHT_FORMATS = {
    **{dtype.name: ProjectionShape(dtype) for dtype in (Dtype.bf16, Dtype.int8, Dtype.fp8_e4m3)},
    "mxfp8": ProjectionShape(Dtype.fp8_e4m3, has_exponents=True),
}


@dataclass(frozen=True)
class ProjectionSpec(Spec):
    target: Target
    shape: ProjectionShape
    tokens: int  # of a tile

    @property
    def is_hopper(self) -> bool:
        return _suits_hopper(self.target, self.shape) and self.tokens > FEW_TOKENS

    @property
    def source(self) -> str:
        return "mla_prolog/project_hopper.cu" if self.is_hopper else "mla_prolog/project.cu"

    @property
    def consumers(self) -> int:
        return min(self.tokens // 64, 2)

    @property
    def warps(self) -> int:
        return 4 + 4 * self.consumers if self.is_hopper else self._split_k_warps * self.shape.columns // 32

    @property
    def _split_k_warps(self) -> int:
        """With few tokens, an SM's one block needs more 32-lane warps than it has columns for."""
        return 2 if self.tokens == FEW_TOKENS and self.target.warp_size == 32 else 1

    @property
    def _stage_bytes(self) -> int:
        row_bytes = round_up(self.shape.columns * self.shape.dtype.itemsize, 128)
        exponents = 4 * (self.tokens + self.shape.columns) if self.shape.has_exponents else 32
        operands = self.tokens * 128 + self.shape.step_depth * row_bytes
        return operands if self.is_hopper else operands + round_up(exponents, 128)

    @property
    def _other_bytes(self) -> int:
        if self.is_hopper:
            return self.warps * 256
        scratch, second_rank = self.target.mma.scratch_bytes, 2048 if self._split_k_warps == 2 else 64
        nope = max(self.tokens * self.shape.nope_dim * 2, 2048)
        return round_up(self.shape.columns // 32 * (scratch + second_rank) + nope, 128)

    @property
    def stages(self) -> int:
        """With few tokens the up projection fills its pipeline while the norms run, and holds them up. For 8-bit
        weights a fourth stage then costs more than it gains."""
        room = self.target.shared_bytes - self._other_bytes - (ROOM_FOR_NORMS if self.tokens <= 64 else 0)
        is_short = self.tokens == FEW_TOKENS and self.shape.dtype.itemsize == 1
        most = 6 if self.is_hopper else 3 if is_short else 4
        return min(room // self._stage_bytes, most) if self.target.async_copy else 1

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._other_bytes

    @property
    def label(self) -> str:
        s = self.shape
        way = f"up head={s.nope_dim}+{s.rope_dim}" if s.nope_dim else "down"
        return f"{self.kernel} {way} dtype={s.dtype}{label_flags(exponents=s.has_exponents)} tokens={self.tokens}"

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
