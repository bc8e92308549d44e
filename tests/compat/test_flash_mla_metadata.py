import itertools

import numpy as np
import pytest

from rtc_attn.compat.flash_mla import (
    FlashMLASchedMeta,
    flash_mla_with_kvcache,
    get_mla_decoding_metadata_dense_fp8,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)
from tests.support.backends import Emulated
from tests.support.flash_mla_cases import Dense, Pool
from tests.support.oracle import BF16, assert_same_bits


def planned(lengths, parts):
    """The SM part of every tile of every sequence, handed out a tile at a time."""
    tiles = [max(-(-length // 64), 1) for length in lengths]
    payload = -(-sum(count + 5 for count in tiles) // parts) + 5
    owners, part, left = [], 0, payload
    for count in tiles:
        owners.append([])
        left -= 5
        for _ in range(count):
            if left < 1:
                part, left = part + 1, payload - 5
            owners[-1].append(part)
            left -= 1
    return owners


def assert_plan(metadata, lengths):
    scheduler, num_splits = metadata
    owners = planned(lengths, len(scheduler))
    assert_same_bits(num_splits, np.cumsum([0, *(len(set(parts)) for parts in owners)], dtype=np.int32))
    starts = {}
    for sequence, parts in enumerate(owners):
        for tile, part in enumerate(parts):
            starts.setdefault(part, (sequence, tile, part - parts[0]))
    assert len(starts) <= len(scheduler)
    boundaries = [starts.get(part, (len(lengths), 0, 0)) for part in range(len(scheduler) + 1)]
    rows = [(*begin[:2], *end[:2], begin[2], 0, 0, 0) for begin, end in itertools.pairwise(boundaries)]
    assert_same_bits(scheduler, np.int32(rows))


LENGTHS = [[], [0], [100_000], [64, 65, -3, 9000, 0, 1], np.random.default_rng(0).integers(0, 3000, 150).tolist()]


@pytest.mark.parametrize("lengths", LENGTHS, ids=lambda lengths: f"{len(lengths)} of {sum(lengths)}")
def test_the_plan_is_upstreams(backend, lengths):
    assert_plan(backend.call(get_mla_metadata, np.int32(lengths), 16, 1), lengths)
    strided = np.repeat(np.int64(lengths), 2)[::2]
    assert_plan(backend.call(get_mla_metadata_dense_fp8, strided, 16, 1), lengths)


def test_a_sparse_plan_counts_topk_and_reads_no_length(backend):
    assert_plan(backend.call(get_mla_metadata, np.int32([5, -1, 10**9]), 16, 1, 16, True, 2048), [2048] * 3)


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ((16, 1), 132),
        ((65, 1), 66),
        ((256, 2), 16),
        ((64, 200), 1),
        ((256, 1, 128, True, 64), 16),
        ((3, 1, 3, True, 64), 264),
    ],
    ids=str,
)
def test_the_sm_parts_of_an_h100(arguments, parts):
    assert get_mla_metadata([5], *arguments)[0].shape == (parts, 8)


@pytest.mark.parametrize(
    ("rows", "kv_heads", "parts"), [(16, 1, 264), (17, 1, 132), (32, 2, 66), (65, 1, 66), (999, 99, 1)]
)
def test_the_sm_parts_of_dense_fp8(rows, kv_heads, parts):
    metadata = get_mla_decoding_metadata_dense_fp8(seqlens_k=[5], num_heads_per_head_k=rows, num_heads_k=kv_heads)
    assert type(metadata) is list
    assert metadata[0].shape == (parts, 8)


@pytest.mark.parametrize(("target", "heads", "parts"), [("sm_90a", None, 3), ("gfx942", None, 1), ("gfx942", 64, 3)])
def test_amd_chips_have_the_forks_sm_parts(target, heads, parts):
    assert Emulated(target).call(get_mla_metadata, np.int32([5]), 64, 1, heads)[0].shape == (parts, 8)


@pytest.mark.parametrize("arguments", [(), (None, 16, 1), ([5],)], ids=str)
def test_the_2026_call_gives_a_blank_object(arguments):
    metadata, num_splits = get_mla_metadata(*arguments)
    assert type(metadata) is FlashMLASchedMeta
    assert not metadata.have_initialized
    assert [num_splits, metadata.config, metadata.tile_scheduler_metadata, metadata.num_splits] == [None] * 4


def test_the_first_decode_fills_the_object(unemulated):
    metadata, x = FlashMLASchedMeta(), Dense(heads=(6, 2))
    for inputs in (x, Dense((5,), q_len=1)):
        unemulated.call(flash_mla_with_kvcache, inputs.q, inputs.cache, inputs.table, inputs.lengths, 512, metadata)
    assert metadata.have_initialized
    assert metadata.config == FlashMLASchedMeta.Config(4, 2, 6, 64, 2, False, False, None, None, None)
    assert metadata.num_splits is metadata.num_splits
    expected = unemulated.call(get_mla_metadata, x.lengths, 6, 2)
    for got, array in zip((metadata.tile_scheduler_metadata, metadata.num_splits), expected, strict=True):
        assert_same_bits(unemulated.get(got), array)


def test_a_sparse_decode_fills_it_with_no_lengths():
    metadata, pool, extra = FlashMLASchedMeta(), Pool(576, 5, (3, 2, 700)), Pool(576, 2, (3, 2, 9))
    q = np.zeros((3, 2, 32, 576), BF16)
    sparse = {"indices": pool.indices, "extra_k_cache": extra.cache, "extra_indices_in_kvcache": extra.indices}
    flash_mla_with_kvcache(q, pool.cache, None, None, 512, metadata, is_fp8_kvcache=True, **sparse)
    assert metadata.config == FlashMLASchedMeta.Config(3, 2, 32, 5, 1, False, True, 700, 2, 9)
    assert metadata.tile_scheduler_metadata.shape == (66, 8)
    assert_plan((metadata.tile_scheduler_metadata, metadata.num_splits), [700] * 3)


def test_a_caller_may_store_its_own_arrays_in_the_object():
    metadata = FlashMLASchedMeta(num_splits="given")
    metadata.tile_scheduler_metadata = "set"
    assert (metadata.tile_scheduler_metadata, metadata.num_splits) == ("set", "given")
