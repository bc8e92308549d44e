"""From the arguments of `sparse_attention` to its problem."""

from typing import Any

from rtc_attn.core.arguments import Arguments, check_size
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.limits import check_limit
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_lengths
from rtc_attn.ops.attention.checks import check_paged_attention, query_dtypes
from rtc_attn.ops.sparse_attention.problem import SparseAttention
from rtc_attn.ops.sparse_attention.reference import listed_keys
from rtc_attn.runtime.host import Host


def check_sparse_attention(args: Arguments, *, index_block: object, **keywords: Any) -> SparseAttention[View]:
    dense = check_paged_attention(args, **keywords)
    tokens, kv_heads = args.array("q", query_dtypes(args)).shape[:-2], dense.k.values.shape[2]
    given, block = args.array("indices", INDICES), check_size("index_block", index_block)
    indices = given.with_axis(len(tokens)) if given.ndim == len(tokens) + 1 else given
    if indices.shape[:-1] not in ((*tokens, kv_heads), (*tokens, 1)):
        axes = ", ".join(map(str, tokens))
        raise ValueError(
            f"indices has the shape {list(given.shape)}; it needs [{axes}, {kv_heads}, n] for a list per token and KV "
            f"head, or [{axes}, 1, n] or [{axes}, n] for one per token"
        )
    check_limit("indices", indices.shape[-1] * block, "keys in a list")
    check_limit("q", dense.batch.q_rows * dense.batch.q_len, "tokens")
    lists = (indices if len(tokens) == 2 else indices.with_axis(1)).broadcast(
        (*dense.out.shape[:2], kv_heads, indices.shape[-1])
    )
    assert lists is not None
    return SparseAttention(**vars(dense), indices=lists, index_block=block)


def check_listed_pages(problem: SparseAttention[View], host: Host) -> None:
    """The pages that no token lists may be missing."""
    batch, table, (pages, block_size) = host(problem.batch), host(problem.block_table), problem.k.values.shape[:2]
    check_lengths(batch)
    for listed in listed_keys(batch, host(problem.indices), problem.index_block):
        row, entries = listed.sequence.index, listed.positions // block_size
        for entry in entries[(table[row, entries] < 0) | (table[row, entries] >= pages)][:1]:
            raise ValueError(
                f"sequence {row} lists a key on block_table[{row}, {entry}] = {table[row, entry]}; "
                f"it needs one of the cache's {pages} pages"
            )
