import numpy as np
import pytest

from rtc_attn import append_kv, cache_slots, paged_attention
from tests.support.oracle import BF16, assert_same_bits

TABLE = np.array([[7, 2, -1], [-1, -1, -1], [0, 5, 9]], np.int32)


@pytest.mark.parametrize(
    ("seq_lens", "keywords", "expected"),
    [
        ([6, 0, 15], {}, [10, -1, 49]),
        ([6, 0, 2], {"num_tokens": 9}, [38, 39, 10, -1, -1, -1, -1, 0, 1]),
        ([11, 3, 16], {"num_tokens": 6}, [14, -1, -1, -1, 49, -1]),
        ([-(2**63), -1, 2**32 + 1], {}, [-1, -1, -1]),
        ([1, 9, 12], {"num_tokens": 6, "cu_seqlens_q": np.array([0, 1, 1, 4])}, [35, 29, 45, 46, -1, -1]),
        ([1, 9, 12], {"num_tokens": 0}, []),
    ],
    ids=["one each", "too few keys", "no page", "absurd lengths", "packed", "none"],
)
def test_slots(backend, seq_lens, keywords, expected):
    slots = backend.call(cache_slots, TABLE, np.array(seq_lens), block_size=5, **keywords)
    assert_same_bits(slots, np.array(expected, np.int64))


def test_a_large_ragged_batch_with_a_strided_table(backend):
    rng = np.random.default_rng(0)
    counts, table = rng.integers(0, 6, 300), rng.integers(0, 2**31, (4, 300)).T
    lengths, starts = (counts + rng.integers(0, 200, 300)).astype(np.int32), np.cumsum([0, *counts])
    expected = [table[b, t // 53] * 53 + t % 53 for b, end in enumerate(lengths) for t in range(end - counts[b], end)]
    slots = backend.call(cache_slots, table, lengths, block_size=53, num_tokens=starts[-1], cu_seqlens_q=starts)
    assert slots.tolist() == expected


def test_an_absurd_page_does_not_wrap_into_the_cache(backend):
    assert backend.call(cache_slots, np.array([[2**60]]), [1], block_size=16).tolist() == [-1]


def test_no_sequences(backend):
    empty = (np.zeros((0, 3), np.int32), np.zeros(0, np.int32))
    assert backend.call(cache_slots, *empty, block_size=4).shape == (0,)
    assert backend.call(cache_slots, *empty, block_size=4, num_tokens=2, cu_seqlens_q=[0]).tolist() == [-1, -1]


def test_a_list_follows_the_array_beside_it(backend):
    assert backend.call(cache_slots, TABLE.tolist(), np.array([6, 0, 15]), block_size=5).tolist() == [10, -1, 49]


def test_attention_finds_what_is_appended_to_the_slots():
    v, lengths = np.random.default_rng(0).normal(size=(3, 1, 16)).astype(BF16), [6, 0, 15]
    caches = [np.full((10, 5, 1, 16), np.nan, BF16) for _ in "kv"]
    append_kv(v, v, *caches, cache_slots(TABLE, lengths, block_size=5))
    assert_same_bits(paged_attention(v, *caches, TABLE, lengths, window=(0, 0))[::2], v[::2])


def test_malformed_cu_seqlens(backend, monkeypatch):
    keywords = {"block_size": 5, "num_tokens": 4, "cu_seqlens_q": [-7, 2, 2, 99]}
    if backend.has_kernels:
        assert backend.call(cache_slots, TABLE, [2, 2, 2], **keywords).tolist() == [35, 36, 0, 1]
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="sequence 0 has the rows -7 to 2; cu_seqlens_q needs"):
        backend.call(cache_slots, TABLE, [2, 2, 2], **keywords)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_table": TABLE[0]}, ValueError, r"block_table has the shape \[3\]"),
        ({"seq_lens": [1, 2]}, ValueError, "seq_lens has the shape .* to match block_table"),
        ({"seq_lens": np.ones(3)}, TypeError, "seq_lens has the dtype fp64"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"block_size": 2**30}, ValueError, "block_size is 1073741824; the limit"),
        ({"num_tokens": 4}, ValueError, "num_tokens is 4; .* a multiple of the 3 sequences"),
        ({"cu_seqlens_q": [0, 1, 2, 3]}, TypeError, "num_tokens is None"),
        ({"cu_seqlens_q": [0, 1], "num_tokens": 1}, ValueError, "cu_seqlens_q has the shape"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=message):
        cache_slots(**{"block_table": TABLE, "seq_lens": [1, 0, 1], "block_size": 5} | changes)
