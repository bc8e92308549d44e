"""MLA in float64, dense and sparse."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rtc_attn.core import nvfp4
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.problem import Batch
from rtc_attn.ops.attention.reference import Index, RowResults, attend_batch, capped, dequantized
from rtc_attn.ops.mla.problem import KeyList, LatentCache, Mla

Token = tuple[int, int]  # an index into [q_rows, q_len]


def reference_mla(problem: Mla[Array]) -> None:
    def operands(sequence: int, queries: Index, slots: Index) -> tuple[Array, Array, Array]:
        k = _keys(problem.cache, slots, sequence)
        return _queries(problem, queries, sequence, slots[2]), k, k[:, : problem.out.shape[3]]

    if problem.lists:
        rows = _attend_to_lists(problem)
    else:
        rows = attend_batch(problem, problem.cache.latent.values.shape, operands)
    rows.store()
    if problem.max_logits is not None:
        problem.max_logits[...] = rows.max_logits


def _queries(problem: Mla[Array], index: Index, sequence: int, kv_head: int) -> Array:
    return np.concatenate(
        [dequantized(half, index, sequence, kv_head) for half in (problem.q_latent, problem.q_rope)], -1
    )


def _keys(cache: LatentCache[Array], slots: Index, sequence: int) -> Array:
    if cache.group_scales is not None and cache.group_scales.dtype == Dtype.fp8_e4m3.numpy:
        rows = nvfp4.dequantize(cache.latent.values[slots], cache.group_scales[slots])
        return dequantized(replace(cache.latent, values=rows), (...,), sequence, slots[2])
    latent, rope = (dequantized(part, slots, sequence, slots[2]) for part in (cache.latent, cache.rope))
    if cache.group_scales is not None:
        scales = cache.group_scales[slots]
        if scales.dtype == np.uint8:
            scales = np.exp2(scales[:, : 7 if scales.shape[1] == 8 else None] - 127.0)  # an eighth is padding
        latent = latent * np.repeat(scales, latent.shape[1] // scales.shape[1], axis=1)
    return np.hstack([latent, rope])


def _attend_to_lists(problem: Mla[Array]) -> RowResults:
    rows = RowResults(problem)
    for sequence, token in _tokens(problem.batch):
        k = np.vstack([_keys(keys.cache, _slots(problem, keys, sequence, token), sequence) for keys in problem.lists])
        logits = capped(problem.scale * (_queries(problem, token, sequence, 0) @ k.T), problem.softcap)
        rows.attend(token, logits, k[:, : problem.out.shape[3]])
    return rows


def _tokens(batch: Batch[Array]) -> Iterator[tuple[int, Token]]:
    """Each query token's sequence, and its place in q."""
    owners, _ = batch.tokens.locate()
    return ((sequence, divmod(number, batch.q_len)) for number, sequence in enumerate(owners.tolist()))


def _used(indices: Array, lengths: Array | None, token: Token, end: int) -> Array:
    """A token's indices that count."""
    leading = indices[token][: None if lengths is None else max(int(lengths[token[0]]), 0)].astype(np.int64)
    return np.asarray(leading[(leading >= 0) & (leading < end)])


def _slots(problem: Mla[Array], keys: KeyList[Array], sequence: int, token: Token) -> Index:
    table, (count, block_size, _, _) = problem.block_table, keys.cache.latent.values.shape
    end = count * block_size if table is None else problem.batch.max_slots
    pages, offsets = np.divmod(_used(keys.indices, keys.lengths, token, end), block_size)
    return pages if table is None else table[sequence, pages], offsets, 0


def check_listed_pages(
    batch: Batch[Array], positions: Array, lengths: Array | None, table: Array, name: str, pages: int, block_size: int
) -> None:
    """Whether every position that counts is on a page of the cache."""
    for sequence, token in _tokens(batch):
        row, entries = table[sequence], _used(positions, lengths, token, batch.max_slots) // block_size
        for entry in entries[(row[entries] < 0) | (row[entries] >= pages)][:1]:
            raise ValueError(
                f"sequence {sequence} has {name}[{sequence}, {entry}] = {row[entry]}, which query token {token[0]} "
                f"lists; it needs one of the cache's {pages} pages"
            )
