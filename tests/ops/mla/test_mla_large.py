"""MLA in graphs, and at sizes that fill a chip. All sequences share one small cache, so any row is cheap to check."""

import numpy as np
import pytest

from rtc_attn import mla_attention, sparse_mla_attention
from tests.support import oracle
from tests.support.arrays import junk, noise
from tests.support.backends import only_cupy
from tests.support.mla_cases import SCALE, Case, assert_lse_as_good_as_plain, inputs_of, packed_pages, quantise_rows
from tests.support.oracle import BF16, E4M3
from tests.support.streams import Stream, refill

SLOTS, ROWS_CHECKED = 8192, 384


def make_cache(form, block_size):
    """The cache, its keywords, and its keys: exact, and as a plain implementation has them."""
    keys = noise(0, SLOTS, 576, dtype=np.float64)
    if form == "flashmla_656":
        rows, keys = quantise_rows(keys, form)
        cache = packed_pages(rows.reshape(-1, block_size, 656), form)
        return cache, {"kv_format": form}, keys, keys.astype(BF16).astype(np.float64)
    dtype, k_scale = (E4M3, float(np.float32(0.013))) if form == "e4m3" else (BF16, 1.0)
    stored = oracle.rounded(keys / k_scale, dtype)
    keys = stored.astype(np.float64) * k_scale
    return stored.reshape(-1, block_size, 576), {"k_scale": k_scale}, keys, keys


def check_some_rows(out, lse, q, slots_of, exact_keys, plain_keys):
    """Tokens from the first to the last, each with another head. `slots_of` gives the slots that a token sees."""
    assert np.isfinite(lse).all()
    assert (out.view(np.uint16) & 0x7F80 != 0x7F80).all()  # finite
    tokens = np.linspace(0, len(q) - 1, ROWS_CHECKED).round().astype(int)
    rows = tokens, np.arange(ROWS_CHECKED) * 37 % q.shape[1]
    counts = np.stack([np.bincount(slots_of(token), minlength=SLOTS) for token in tokens])

    def attend(keys, dtype):
        weights = np.exp(SCALE * q[rows].astype(np.float64) @ keys.T)
        total = (weights * counts).sum(axis=1)
        return ((weights / total[:, None]).astype(dtype) * counts.astype(np.float64)) @ keys[:, :512], np.log(total)

    (exact, exact_lse), (plain, plain_lse) = attend(exact_keys, np.float64), attend(plain_keys, BF16)
    for group in np.array_split(np.argsort(counts.sum(axis=1)), 8):  # so that short rows do not excuse long ones
        oracle.assert_as_good_as_plain(out[rows][group], exact[group], plain[group].astype(BF16))
    assert_lse_as_good_as_plain(lse[rows], exact_lse, plain_lse)


@only_cupy
@pytest.mark.parametrize(
    ("sequences", "longest", "q_len", "heads", "form", "block_size"),
    [
        (128, 16_000, 1, 16, "bf16", 64),
        (128, 16_000, 2, 128, "bf16", 64),
        (96, 9_000, 1, 64, "bf16", 16),
        (96, 9_000, 1, 32, "bf16", 1),
        (1, 130_000, 1, 128, "bf16", 64),
        (1500, 300, 1, 16, "bf16", 64),
        (2, 3_000, 500, 16, "bf16", 256),
        (128, 16_000, 1, 16, "e4m3", 64),
        (128, 16_000, 2, 128, "e4m3", 64),
        (64, 9_000, 2, 64, "flashmla_656", 64),
    ],
)
def test_a_ragged_batch(gpu, sequences, longest, q_len, heads, form, block_size):
    rng, (cache, keywords, *keys) = np.random.default_rng(0), make_cache(form, block_size)
    lengths = rng.permutation(np.geomspace(longest, q_len, sequences).round().astype(np.int32))
    table = rng.integers(len(cache), size=(sequences, longest // block_size + 1), dtype=np.int32)
    table[np.arange(table.shape[1]) * block_size >= lengths[:, None]] = 2**31 - 1
    q = noise(1, sequences, q_len, heads, 576)
    results = gpu.call(mla_attention, q, cache, table, lengths, scale=SCALE, return_lse=True, **keywords)

    def slots_of(token):
        b, i = divmod(token, q_len)
        entries, offsets = np.divmod(np.arange(lengths[b] - q_len + i + 1), block_size)
        return table[b, entries] * block_size + offsets

    check_some_rows(*(x.reshape(-1, *x.shape[2:]) for x in (*results, q)), slots_of, *keys)


@only_cupy
@pytest.mark.parametrize(
    ("tokens", "topk", "heads", "form"),
    [
        (256, 2048, 128, "flashmla_656"),
        (4, 2048, 128, "flashmla_656"),
        (148, 2048, 16, "flashmla_656"),
        (600, 2048, 64, "bf16"),
        (70_000, 24, 2, "bf16"),
    ],
)
def test_many_lists(gpu, tokens, topk, heads, form):
    rng, (cache, keywords, *keys) = np.random.default_rng(0), make_cache(form, 64)
    indices = rng.integers(-SLOTS // 8, SLOTS, (tokens, topk), dtype=np.int32)
    indices[:, 0] = np.arange(tokens) % SLOTS
    q = noise(1, tokens, heads, 576)
    results = gpu.call(sparse_mla_attention, q, cache, indices, scale=SCALE, return_lse=True, **keywords)
    check_some_rows(*results, q, lambda token: indices[token][indices[token] >= 0], *keys)


@pytest.mark.parametrize("topk", [None, 300], ids=["dense", "sparse"])
def test_a_graph_replays_with_other_lengths(gpu, topk):
    """A batch of 24, of which most are padding at first."""
    lookup = [np.full((24, topk), -1, np.int32)] if topk else [np.full((24, 50), -1, np.int32), np.zeros(24, np.int32)]
    blanks = [junk((24, 16, 576), BF16), junk((80, 64, 576), BF16), *lookup]
    arrays, stream = [gpu.put(x) for x in blanks], Stream(gpu)
    function = sparse_mla_attention if topk else mla_attention
    results, replay = stream.capture(lambda: function(*arrays, scale=SCALE, return_lse=True))
    for lengths in ((5, 900) + (0,) * 22, (0,) * 23 + (3000,), tuple(range(1, 240, 10))):
        inputs = inputs_of(Case("replayed", lengths=lengths, block_size=64, topk=topk))
        if topk:
            inputs.args[2][inputs.args[2] >= inputs.pages * 64] = -1  # the graph's cache has more pages
        refill(gpu, arrays, blanks, inputs.args)
        stream.run(replay)
        inputs.check(*map(gpu.get, results))
