"""The kernel shapes to build for the lists of `rtc-attn compile`, or for a model's config."""

from __future__ import annotations

import itertools
from dataclasses import replace

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, QUANTIZED_PAGES, Dtype
from rtc_attn.core.limits import check_any_head_dim, check_head_dim, padded_head_dim
from rtc_attn.errors import listed
from rtc_attn.jit.spec import Shape
from rtc_attn.ops.attention.backward.config import BackwardShape
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.attention.prefill_config import PrefillShape
from rtc_attn.ops.mla.config import MlaShape, check_rope_dim, packed_shapes
from rtc_attn.ops.mla_prolog.project import NOPE_DIMS, ROPE_DIMS, WEIGHT_FORMATS, ProjectionShape
from rtc_attn.ops.select_keys.config import IndexerShape

from .model_config import Model

DtypePair = tuple[Dtype, Dtype]  # q's and the cache's
MlaRow = tuple[int, int] | str  # the latent and rope widths, or a packed format

COMMON_HEAD_DIMS = [(64, 64), (128, 128)]
COMMON_BLOCK_SIZES = [16]
COMMON_GQA_RATIOS = [1, 4, 8]
COMMON_MLA_ROWS: list[MlaRow] = [(512, 64)]
COMMON_PROLOG_HEADS = [(128, 64)]
PROLOG_HEADS = {f"{nope}+{rope}": (nope, rope) for nope in NOPE_DIMS for rope in ROPE_DIMS}
UNPAGED = 0  # as a block size


def dtype_pairs(dtypes: list[Dtype], default: Dtype | None = None) -> list[DtypePair]:
    """A listed dtype is a cache's. A quantised one is built for each listed 16-bit q, or else for `default` or both."""
    q_dtypes = [dtype for dtype in dtypes if dtype in FLOAT16S] or ([default] if default else [*FLOAT16S])
    return [(q, kv) for kv in dtypes or q_dtypes for q in q_dtypes if kv == q or kv in QUANTIZED_PAGES]


def _q_dtypes(pairs: list[DtypePair]) -> list[Dtype]:
    return list(dict.fromkeys(q for q, _ in pairs))


def head_shapes(
    dtypes: list[Dtype], head_dims: list[tuple[int, int]], block_sizes: list[int], gqa_ratios: list[int]
) -> list[DecodeShape]:
    if block_sizes == [UNPAGED] and Dtype.nvfp4 in dtypes:
        raise ValueError("--block-size is none; nvfp4 is a dtype of paged caches only")
    pairs = dtype_pairs(dtypes)
    blocks = [*(block_sizes or COMMON_BLOCK_SIZES), UNPAGED]
    sizes = (head_dims or COMMON_HEAD_DIMS, blocks, gqa_ratios or COMMON_GQA_RATIOS)
    shapes = [DecodeShape(*pair, *dims, block, ratio) for pair, dims, block, ratio in itertools.product(pairs, *sizes)]
    return _as_launched(shapes, "--head-dim", needs_pages=bool(block_sizes) or Dtype.nvfp4 in dtypes)


def _as_launched(shapes: list[DecodeShape], origin: str, needs_pages: bool) -> list[DecodeShape]:
    """Unpaged heads are padded. Pages cannot be, so their shapes are left out, or refused if they were asked for."""
    launched = []
    for shape in (shape for shape in shapes if shape.block_size != UNPAGED or shape.kv_dtype is not Dtype.nvfp4):
        sizes = shape.head_dim, shape.v_dim
        for size in sizes:
            check_any_head_dim(origin, size)
            if needs_pages and shape.block_size != UNPAGED:
                check_head_dim(f"for a paged cache, {origin}", size, shape.kv_dtype)
        head_dim, v_dim = (padded_head_dim(size, shape.kv_dtype) for size in sizes)
        if shape.block_size == UNPAGED or (head_dim, v_dim) == sizes:
            launched.append(replace(shape, head_dim=head_dim, v_dim=v_dim))
    return launched


def training_shapes(forward: Shape | None, dropout: bool) -> list[BackwardShape]:
    """Those that the gradients of a forward shape need, if it has any."""
    heads = forward.prefill if isinstance(forward, DecodeShape) else forward
    if not isinstance(heads, PrefillShape) or heads.kv_dtype not in FLOAT16S or heads.variant:
        return []
    return [BackwardShape(heads.dtype, heads.head_dim, heads.v_dim, drops) for drops in dict.fromkeys((False, dropout))]


def mla_shapes(
    pairs: list[DtypePair], rope_dtypes: list[Dtype], rows: list[MlaRow], origin: str = "--mla-row"
) -> list[MlaShape]:
    q_dtypes, shapes = _q_dtypes(pairs), []
    for rope in rope_dtypes:
        if rope is Dtype.nvfp4:
            raise ValueError("--rope-dtype is nvfp4, which is not a dtype of MLA's cache")
        if rope not in (*q_dtypes, *QUANTIZED):
            raise ValueError(f"--rope-dtype is {rope}; a 16-bit rope part needs q's type, which is {listed(q_dtypes)}")
    for row in rows or COMMON_MLA_ROWS:
        if isinstance(row, str):
            shapes += [shape for q in q_dtypes for shape in packed_shapes(q)[row]]
            continue
        latent_dim, rope_dim = row
        for q, kv in pairs:
            if kv is Dtype.nvfp4:
                raise ValueError("--dtype has nvfp4, which is not a dtype of MLA's cache")
            check_head_dim(f"the latent width of {origin}", latent_dim, kv)
            for rope in rope_dtypes if rope_dtypes and rope_dim else [kv]:
                if rope in (q, *QUANTIZED):
                    check_rope_dim(f"the rope width of {origin}", rope_dim, rope)
                    shapes.append(MlaShape(q, kv, rope, latent_dim, rope_dim, latent_dim))
    return shapes


def indexer_shapes(pairs: list[DtypePair], heads: list[tuple[int, int]], origin: str) -> list[IndexerShape]:
    """An 8-bit q runs in fp16, unless it and the keys are e4m3. Beside an NVFP4 cache the keys have q's dtype."""
    quantized = [kv for _, kv in pairs if kv in QUANTIZED]
    pairs = list(dict.fromkeys((q, q if kv is Dtype.nvfp4 else kv) for q, kv in pairs))
    pairs += [(Dtype.fp16, kv) for kv in quantized] + [(kv, kv) for kv in quantized if kv is Dtype.fp8_e4m3]
    shapes = [IndexerShape(q, kv, head_dim, count) for (q, kv), (count, head_dim) in itertools.product(pairs, heads)]
    for shape in shapes:
        check_head_dim(f"the head size of {origin}", shape.head_dim, shape.kv_dtype)
    return shapes


def prolog_shapes(heads: list[tuple[int, int]], formats: list[ProjectionShape]) -> list[ProjectionShape]:
    """The down projection in each weight format, and the up projection for each head size too."""
    downs, heads = formats or [WEIGHT_FORMATS["bf16"]], heads or COMMON_PROLOG_HEADS
    return downs + [replace(down, nope_dim=nope, rope_dim=rope) for down in downs for nope, rope in heads]


def model_shapes(
    model: Model,
    dtypes: list[Dtype],
    block_sizes: list[int],
    rope_dtypes: list[Dtype],
    rows: list[MlaRow],
    weights: list[ProjectionShape],
) -> list[Shape]:
    """Unpaged 16-bit keys, as transformers has them, and a server's paged cache in each of `dtypes`."""
    pairs = dtype_pairs(dtypes, model.dtype)
    needs_pages = bool(block_sizes) or any(dtype in QUANTIZED_PAGES for dtype in dtypes)
    shapes: list[Shape] = [*indexer_shapes(pairs, [model.indexer] if model.indexer else [], "the model's indexer")]
    for layer in model.layers:
        caches = [(q, q, UNPAGED) for q in _q_dtypes(pairs)]
        if layer.mla_row:
            shapes += mla_shapes(pairs, rope_dtypes, rows or [layer.mla_row], "the model's MLA row")
        elif rope_dtypes or rows:
            raise ValueError("--mla-row and --rope-dtype are for MLA, which this model does not use")
        else:
            caches += [(*pair, block) for pair in pairs for block in block_sizes or COMMON_BLOCK_SIZES]
        heads = [DecodeShape(q, kv, layer.head_dim, layer.v_dim, block, layer.gqa_ratio) for q, kv, block in caches]
        shapes += _as_launched(heads, "the model's head size", needs_pages)
        if layer.prolog_head and layer.prolog_head in PROLOG_HEADS.values() and Dtype.bf16 in _q_dtypes(pairs):
            shapes += prolog_shapes([layer.prolog_head], weights)
        elif weights:
            raise ValueError(
                "--weight-dtype is for mla_prolog, which needs an MLA model in bf16 with a q_lora_rank "
                f"and nope+rope head sizes of {listed(PROLOG_HEADS)}"
            )
    return shapes
