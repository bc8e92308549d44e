"""FlashAttention-2's operations: those of FlashAttention-3, with the conventions in which the two differ."""

from dataclasses import replace
from functools import partial
from typing import Any

from rtc_attn.compat.flash_attn.forward import check_forward, forward_with
from rtc_attn.compat.flash_attn.kvcache import WITH_KVCACHE, ExtendCache, check_paged, check_with_cache
from rtc_attn.core.arguments import Arguments, check_shape
from rtc_attn.core.dtypes import FLOAT16S, FLOATS, INDICES, Dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import View
from rtc_attn.ops.attention.checks import check_attention
from rtc_attn.ops.attention.problem import Attention, Batch
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.ops.varlen import Tokens

_VERSION_3_DEFAULTS: dict[str, Any] = {"attention_chunk": 0, "pack_gqa": None, "sm_margin": 0}


def _check_dense(
    args: Arguments, *, packed: str | None, is_varlen: bool, dropout_p: float, **keywords: Any
) -> Attention[View]:
    """`packed` is "qkv" or "kv", if the call has such an array."""
    if packed:
        _unpack(args, packed, "T" if is_varlen else "B, S")
    if is_varlen:  # FlashAttention-3 would take a side that has no cu_seqlens for batched
        for side in ("cu_seqlens_q", "cu_seqlens_k"):
            args.given[side] = args.array("cu_seqlens" if packed == "qkv" else side, INDICES, "[B + 1]")
    args.array("q", _dtypes(args))
    check = partial(check_attention, dropout=dropout_p)
    return _as_version_2(check_forward(args, check, num_splits=0, **_VERSION_3_DEFAULTS, **keywords))


def _unpack(args: Arguments, name: str, tokens: str) -> None:
    """Gives the layers of qkv or kv the names of its letters."""
    packed = args.array(name, _dtypes(args), f"[{tokens}, {len(name)}, H, D]")
    axis = packed.ndim - 3
    check_shape(packed, (*packed.shape[:axis], len(name), *packed.shape[-2:]))
    stacked = packed.transposed(axis, *range(axis), axis + 1, axis + 2)
    args.given |= {letter: stacked.layer(index) for index, letter in enumerate(name)}


def _dtypes(args: Arguments) -> tuple[Dtype, ...]:
    return FLOAT16S if args.chip else FLOATS


def _as_version_2(problem: Attention[View]) -> Attention[View]:
    """Its LSE is +inf for a query that sees no key."""
    if problem.softcap and problem.alibi_slopes:
        raise ValueError(
            "softcap was given with alibi_slopes; FlashAttention-2 adds ALiBi after the cap and our kernels before it, "
            "so one of the two needs to be off"
        )
    return replace(problem, lse_form=LseForm.bare)


def _check_varlen_paged(args: Arguments, **keywords: Any) -> ExtendCache[View]:
    """The keys lie in pages, so cu_seqlens_k gives only their numbers."""
    args.array("q", _dtypes(args))
    shape = args.array("cu_seqlens_q", INDICES, "[B + 1]").shape
    starts = check_shape(args.array("cu_seqlens_k", INDICES), shape, "to match cu_seqlens_q")
    del args.given["cu_seqlens_k"]
    args.given["k_cache"], args.given["v_cache"] = (args.array(name, list(Dtype)) for name in "kv")
    problem = check_forward(args, check_paged, num_splits=0, **_VERSION_3_DEFAULTS, **keywords)
    return ExtendCache(_as_version_2(problem), None, None, Tokens(problem.batch.sequences, MAX_LENGTH, 1, starts))


def _check_kvcache(args: Arguments, **keywords: Any) -> ExtendCache[View]:
    args.array("q", _dtypes(args))
    args.rename({"block_table": "page_table"})
    problem = check_with_cache(args, _is_local, max_seqlen_q=0, **_VERSION_3_DEFAULTS, **keywords)
    return replace(problem, attention=_as_version_2(problem.attention))


def _is_local(batch: Batch[View]) -> bool:
    """Upstream opens a side of the window that is as long as a row of the cache."""
    return min(batch.window) < batch.max_slots


DENSE = forward_with(_check_dense, "flash_attn_2", autocasts=("q", "k", "v", "qkv", "kv"))
VARLEN_PAGED = WITH_KVCACHE.with_check(_check_varlen_paged, "flash_attn_2_with_block_table")
KVCACHE = WITH_KVCACHE.with_check(_check_kvcache, "flash_attn_2_with_kvcache")
