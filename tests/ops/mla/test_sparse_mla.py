"""sparse_mla_attention against the oracle, and the faults of its lists."""

import numpy as np
import pytest

from rtc_attn import sparse_mla_attention
from tests.support.arrays import by_slot, ints, junk, normal
from tests.support.backends import Torch
from tests.support.faults import assert_extra_rows_are_empty, assert_named_before_any_write, assert_nan_only_in
from tests.support.mla_cases import SCALE, SPARSE, Case, SparseInputs, each_case_on_its_back_ends
from tests.support.oracle import (
    BF16,
    E4M3,
    assert_attends,
    assert_empty,
    assert_lse_close,
    assert_same_bits,
    assert_same_results,
)


@each_case_on_its_back_ends(SPARSE)
def test_case(any_schedule, case):
    SparseInputs(case).run_into_junk_and_check(any_schedule)


def test_cpu_tensors():
    SparseInputs(Case("tensors", topk=40, packed="flashmla_656")).run_and_check(Torch("cpu"))


def test_a_repeated_slot_counts_each_time(any_schedule):
    cache = junk((2, 16, 576), BF16)
    cache[0, 3], cache[1, 4] = 1, 5
    arrays = (np.zeros((1, 16, 576), BF16), cache, ints([[3, -1, 20, 3, 32, 3]]))
    out, lse = any_schedule.call(sparse_mla_attention, *arrays, scale=SCALE, return_lse=True)
    assert (out == 2).all()
    assert_lse_close(lse, np.full((1, 16), np.log(4)))


@pytest.mark.parametrize("form", ["bf16", "a pair", "e4m3"])
def test_the_keys_of_a_second_cache_join_the_softmax(backend, form):
    def given(cache):
        return (cache[..., :512].copy(), cache[..., 512:].copy()) if form == "a pair" else cache

    rng, dtype, k_scale = np.random.default_rng(0), E4M3 if form == "e4m3" else BF16, 0.5
    q, window, compressed = normal(3, 16, 576), normal(2, 64, 576, dtype=dtype), normal(9, 5, 576, dtype=dtype)
    indices, extra, counts = rng.integers(-9, 128, (3, 70)), rng.integers(-9, 45, (3, 50)), [50, 0, 33]
    second = {"extra_kv_cache": given(compressed), "extra_indices": extra, "extra_topk_lens": counts}
    out = backend.call(sparse_mla_attention, q, given(window), indices, scale=SCALE, k_scale=k_scale, **second)
    for token, count in enumerate(counts):
        lists = (window, indices[token]), (compressed, extra[token, :count])
        keys = (
            np.concatenate([by_slot(cache)[slots[slots >= 0], None] for cache, slots in lists]).astype(float) * k_scale
        )
        assert_attends(out[None, token], q[None, token], keys, keys[..., :512], BF16, scale=SCALE)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"extra_indices": None}, TypeError, "extra_indices is None"),
        ({"extra_kv_cache": None}, TypeError, "extra_kv_cache is None"),
        ({"extra_kv_cache": normal(2, 16, 576, dtype=E4M3)}, ValueError, "it needs those of kv_cache"),
        ({"k_scale": np.ones((2, 16, 1), np.float32)}, ValueError, "with extra_kv_cache it needs one"),
        ({"block_table": [[0]]}, ValueError, "extra_kv_cache was given with block_table"),
    ],
)
def test_a_second_cache_that_does_not_fit_is_refused(change, error, message):
    cache = normal(2, 16, 576)
    second = {"extra_kv_cache": cache, "extra_indices": [[1]]} | change
    with pytest.raises(error, match=message):
        sparse_mla_attention(normal(1, 16, 576), cache, [[0]], scale=SCALE, **second)


def test_python_lists(backend):
    inputs = SparseInputs(Case("lists", lengths=(30, 9), topk=20, by_position=True, q_len=(2, 1), topk_lens=(9, 20, 3)))
    inputs.args[2] = inputs.args[2].tolist()
    lists = {name: inputs.keywords[name].tolist() for name in ("block_table", "cu_seqlens_q", "topk_lens")}
    inputs.run_and_check(backend, **lists)


def test_strided_indices_give_the_bits_of_dense_ones(backend):
    inputs = SparseInputs(Case("strided", lengths=(90, 9), topk=70, topk_lens=(66, 30)))
    expected = inputs.run(backend)
    inputs.args[2] = np.asfortranarray(inputs.args[2])
    assert_same_results(inputs.run(backend, topk_lens=ints([66, 0, 30])[::2]), expected)


def test_a_cache_of_no_pages(backend):
    arrays = (normal(2, 16, 576), junk((0, 16, 576), BF16), ints([[0, -1, 5]] * 2))
    assert_empty(*backend.call(sparse_mla_attention, *arrays, scale=SCALE, return_lse=True))


def test_no_queries_at_all(backend):
    arrays = (normal(0, 16, 576), junk((1, 16, 576), BF16), np.zeros((0, 8), np.int32))
    out, lse = backend.call(sparse_mla_attention, *arrays, scale=SCALE, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))


def test_tokens_after_the_last_sequence_are_empty(backend):
    inputs = SparseInputs(Case("padded", lengths=(9, 40), q_len=(2, 1), topk=20, by_position=True))
    inputs.args[2] = np.concatenate([inputs.args[2], np.zeros((2, 20), np.int32)])
    assert_extra_rows_are_empty(backend, inputs, 2)


def test_batch_invariant_bits_ignore_the_other_tokens(any_schedule):
    inputs = SparseInputs(Case("invariant", lengths=(700, 40, 300), topk=600, options={"batch_invariant": True}))
    together = inputs.run(any_schedule, out_dtype="fp32")
    q, cache, indices = inputs.args
    for t in range(3):
        inputs.args = [q[t : t + 1], cache, indices[t : t + 1]]
        for alone, among in zip(inputs.run(any_schedule, out_dtype="fp32", num_splits=t), together, strict=True):
            assert_same_bits(alone[0], among[t])


@pytest.fixture(params=[-1, 10**6, 2**32], ids=["negative page", "page past the cache", "page that wraps 32 bits"])
def faulty(request):
    """Token 2, the second of sequence 1, lists a position on a bad page."""
    case = Case("faults", lengths=(50, 90, 70), q_len=(1, 3, 1), topk=300, by_position=True, index_dtype=np.int64)
    inputs = SparseInputs(case)
    inputs.table[1, -1] = request.param
    inputs.args[2][2, 170] = inputs.table.shape[1] * 16 - 3
    return inputs


def test_a_token_that_lists_a_bad_page_gets_nan_and_touches_no_other(any_schedule, faulty):
    if not any_schedule.has_kernels:
        with pytest.raises(ValueError, match=r"sequence 1 has block_table\[1, 6\] = .* query token 2 lists"):
            faulty.run(any_schedule)
        return
    assert_nan_only_in(2, faulty, *faulty.run(any_schedule))


def test_the_check_switch_names_the_sequence_before_anything_is_written(device, faulty, monkeypatch):
    assert_named_before_any_write(device, faulty, monkeypatch)


def test_the_check_switch_passes_junk_that_is_never_read(device, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    SparseInputs(Case("fine", lengths=(90, 9), topk=20, by_position=True, topk_lens=(11, 20))).run_and_check(device)


def test_every_position_is_on_a_bad_page_if_the_cache_has_none(device):
    arrays = (normal(2, 16, 576), junk((0, 16, 576), BF16), ints([[3, -1], [-1, 16]]))
    out, lse = device.call(sparse_mla_attention, *arrays, block_table=ints([[0], [0]]), scale=SCALE, return_lse=True)
    assert np.isnan(out[0]).all()
    assert_empty(out[1], lse[1])


@pytest.mark.parametrize("starts", [[0, 5, 2, 6], [-4, 1, 2, 99], [3, 3, 3, 3], [2**31 - 1, -(2**31), 0, 1]])
def test_malformed_query_starts_are_clamped_or_named(backend, starts):
    arrays = (normal(6, 16, 576), normal(3, 16, 576), ints([range(16)] * 6))
    keywords = {"scale": SCALE, "block_table": ints([[0], [1], [2]]), "cu_seqlens_q": ints(starts)}
    if backend.has_kernels:
        out = backend.call(sparse_mla_attention, *arrays, **keywords)
        assert (np.isfinite if starts == sorted(starts) else np.isnan)(out).all()
    else:
        with pytest.raises(ValueError, match=r"sequence \d has the rows .* cu_seqlens_q needs"):
            backend.call(sparse_mla_attention, *arrays, **keywords)
