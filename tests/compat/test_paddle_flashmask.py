"""Paddle's FlashMask calls."""

import functools
import inspect
from types import SimpleNamespace

import numpy as np
import pytest

from rtc_attn.compat.paddle import flashmask_attention, flashmask_attention_v2, flashmask_get_unique_id
from tests.support import oracle
from tests.support.arrays import int_zeros, zeros
from tests.support.backends import Emulated, Torch
from tests.support.column_masks import FORMS, dense_mask, random_blocks, random_ranges
from tests.support.flash_cases import HEADS, KV_HEADS, assert_masked, list_as_tuple, qkv
from tests.support.oracle import BF16, E4M3, FP16

ROWS = "startend_row_indices"
PYTHON_FORMS = [(True, 1), (True, 2), (False, 2), (False, 4)]
with_lse = functools.partial(list_as_tuple, flashmask_attention, return_softmax_lse=True)


@pytest.mark.parametrize(("causal", "width"), PYTHON_FORMS)
@pytest.mark.parametrize(("q_len", "keys", "heads"), [(40, 70, 1), (70, 40, KV_HEADS), (1, 127, HEADS)])
def test_the_ranges_hold_raw_row_numbers(unemulated, causal, width, q_len, keys, heads):
    arrays, rows = qkv((2, q_len), (2, keys)), random_ranges(2, heads, q_len, keys, width)
    results = unemulated.call(with_lse, *arrays, rows, causal=causal)
    assert_masked(*results, *arrays, dense_mask(rows, causal, q_len))


@pytest.mark.parametrize(("causal", "width"), FORMS)
def test_the_operator_takes_every_form(unemulated, causal, width):
    arrays, rows = qkv((1, 130), (1, 140)), random_ranges(1, KV_HEADS, 130, 140, width)
    blocks = random_blocks(rows, 130)

    def call(*given):
        return flashmask_attention_v2(*given, flashmask_get_unique_id(), 0.2, causal, 0, 1)

    results = unemulated.call(call, *arrays, rows, blocks)
    assert_masked(*results, *arrays, dense_mask(rows, causal, 130, blocks), scale=0.2)


def test_a_block_mask_reaches_the_kernels(backend):
    arrays, rows = qkv((1, 130), (1, 140)), random_ranges(1, 1, 130, 140, 2)
    blocks = np.array([[[[1, 0], [0, 1]]]], np.int32)
    assert_masked(
        *backend.call(with_lse, *arrays, rows, block_mask=blocks), *arrays, dense_mask(rows, False, 130, blocks)
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window_size", [0, 5, (3, 9), [9, 0], 2**40, -1, (-1, 4), (4, -1), (-3, 2), (-99, 99)])
def test_no_side_of_a_window_is_open(unemulated, window_size, causal):
    arrays, (left, right) = qkv((2, 40), (2, 40)), np.broadcast_to(window_size, 2)
    i, j = np.ogrid[:40, :40]
    visible = (i - left <= j) & (j <= (i if causal else i + right))
    assert_masked(*unemulated.call(with_lse, *arrays, window_size=window_size, causal=causal), *arrays, visible)


@pytest.mark.parametrize(("left", "right"), [(5, -2), (-2, 5), (-39, 50), (50, -39), (50, -40), (-3, 2)])
def test_a_window_past_the_query_reaches_the_kernels(device, left, right):
    arrays = qkv((2, 40), (2, 40))
    visible = np.tri(40, 40, right, bool) & ~np.tri(40, 40, -left - 1, bool)
    out, lse = device.call(with_lse, *arrays, window_size=(left, right))
    assert_masked(out, lse, *arrays, visible)
    oracle.assert_same_bits(device.call(flashmask_attention, *arrays, window_size=(left, right)), out)


def test_a_window_past_the_query_needs_no_call_before_a_capture(monkeypatch):
    backend, arrays = Emulated("sm_90a"), qkv((1, 37), (1, 37))
    monkeypatch.setattr(backend.gpu, "capturing", True)
    visible = np.tri(37, 37, -2, bool) & ~np.tri(37, 37, -6, bool)
    assert_masked(*backend.call(with_lse, *arrays, window_size=(5, -2)), *arrays, visible)


def test_the_operator_takes_the_order_that_has_no_unique_id(unemulated):
    arrays, rows = qkv((1, 20), (1, 30)), random_ranges(1, 1, 20, 30, 2)
    for causal, results in (
        (True, unemulated.call(flashmask_attention_v2, *arrays, rows, None, 0.2, True)),
        (False, unemulated.call(flashmask_attention_v2, *arrays, rows, None, 0.2, False)),
        (True, unemulated.call(flashmask_attention_v2, *arrays, rows, None, 0.2, is_causal=True)),
    ):
        assert_masked(*results, *arrays, dense_mask(rows, causal, 20), scale=0.2)


@pytest.mark.parametrize("causal", [False, True])
def test_the_scale_counts_without_a_mask_and_outside_training(unemulated, causal):
    arrays, keywords = qkv((2, 20), (2, 30), FP16), {"softmax_scale": 0.3, "causal": causal, "training": False}
    out, lse = unemulated.call(with_lse, *arrays, **keywords)
    assert_masked(out, lse, *arrays, np.tri(20, 30, 10 if causal else 30, bool), scale=0.3)
    oracle.assert_same_bits(unemulated.call(flashmask_attention, *arrays, **keywords), out)


@pytest.mark.parametrize(("keys", "expected"), [(9, -np.inf), (0, np.inf)])
def test_the_lse_tells_hidden_rows_from_no_keys(unemulated, keys, expected):
    out, lse = unemulated.call(with_lse, *qkv((2, 5), (2, keys)), np.zeros((2, 1, keys, 1), np.int32), causal=True)
    assert not out.any()
    np.testing.assert_array_equal(lse, np.full((2, HEADS, 5), expected))


@pytest.mark.parametrize(("batch", "q_len"), [(0, 5), (2, 0)])
def test_no_queries_give_empty_results(unemulated, batch, q_len):
    q, k, v = qkv((batch, q_len), (batch, 9))
    out, lse = unemulated.call(with_lse, q, k, v, np.zeros((batch, 1, 9, 2), np.int32))
    assert (out.shape, lse.shape) == (q.shape, (batch, HEADS, q_len))


def test_tensors_give_tensors():
    arrays, rows = qkv((1, 20), (1, 30)), random_ranges(1, 1, 20, 30, 4)
    assert_masked(*Torch("cpu").call(with_lse, *arrays, rows), *arrays, dense_mask(rows, False, 20))


def test_the_arguments_come_in_upstreams_order():
    def names(function):
        return " ".join(inspect.signature(function).parameters)

    assert names(flashmask_attention) == (
        "query key value startend_row_indices dropout causal window_size return_softmax_lse return_seed_offset "
        "fixed_seed_offset rng_name training name softmax_scale block_mask unique_id rank nranks group"
    )
    assert names(flashmask_attention_v2) == (
        "q k v startend_row_indices block_mask unique_id softmax_scale is_causal rank nranks"
    )
    oracle.assert_same_bits(flashmask_get_unique_id(), np.zeros(128, np.uint8))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({ROWS: int_zeros(2, 1, 30, 1)}, ValueError, f"{ROWS} has 1 entries .* causal=False it needs 2 or 4"),
        ({ROWS: int_zeros(2, 1, 30, 4), "causal": True}, ValueError, f"{ROWS} has 4 entries .* it needs 1 or 2"),
        ({ROWS: int_zeros(1, 1, 30, 2)}, ValueError, f"{ROWS} has 1 sequences; it needs the 2 of key"),
        ({ROWS: int_zeros(2, 3, 30, 2)}, ValueError, f"{ROWS} has 3 heads; it needs 1, 2 or 8"),
        ({ROWS: int_zeros(2, 1, 20, 2)}, ValueError, f"{ROWS} has 20 columns; .* the 30 tokens of key$"),
        ({ROWS: int_zeros(30, 2)}, ValueError, rf"{ROWS} has the shape \[30, 2\]; it needs \[B, Hm, Sk, W\]"),
        ({ROWS: zeros(2, 1, 30, 2, dtype="f4")}, TypeError, f"{ROWS} has the dtype fp32"),
        ({"block_mask": int_zeros(2, 2, 1, 1)}, ValueError, rf"^block_mask has the shape .* \[2, 1, 1, 1\].* {ROWS}"),
        ({"block_mask": int_zeros(2, 1, 2, 1)}, ValueError, r"^block_mask has the shape \[2, 1, 2, 1\]"),
        ({"block_mask": zeros(2, 1, 1, 1, dtype="f4")}, TypeError, "^block_mask has the dtype fp32"),
        ({"block_mask": int_zeros(2, 1, 1, 1), ROWS: None}, ValueError, f"block_mask was given without {ROWS}"),
        ({"window_size": 0}, ValueError, f"window_size was given with {ROWS}"),
        ({"window_size": 3, ROWS: None}, ValueError, "query has 20 tokens and key 30; window_size"),
        ({"window_size": -1, ROWS: None}, ValueError, "query has 20 tokens and key 30; window_size"),
        ({"window_size": (1, 2, 3), ROWS: None}, TypeError, "window_size is .* an integer or a pair"),
        ({"window_size": (None, 2), ROWS: None}, TypeError, "a side of window_size is None"),
        ({"query": zeros(40, 8, 64, dtype=BF16)}, ValueError, "query has the shape"),
        ({"query": zeros(2, 20, 8, 64, dtype=E4M3)}, TypeError, "query has the dtype fp8_e4m3"),
        ({"query": zeros(2, 20, 7, 64, dtype=BF16)}, ValueError, "query has 7 heads; .* of key"),
        ({"value": zeros(2, 30, 2, 64, dtype=FP16)}, TypeError, "value has the dtype fp16; it needs bf16"),
        ({"value": zeros(2, 31, 2, 64, dtype=BF16)}, ValueError, "value has the shape .* to match key"),
        ({"value": zeros(2, 29, 2, 64, dtype=BF16)}, ValueError, "value has the shape .* to match key"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale is a str"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"dropout": 0.1}, ValueError, "dropout is 0.1"),
        ({"return_seed_offset": True}, ValueError, "return_seed_offset is True"),
        ({"fixed_seed_offset": int_zeros(2)}, ValueError, "fixed_seed_offset is array"),
        ({"rng_name": "local"}, ValueError, "rng_name is 'local'"),
        ({"name": "layer"}, ValueError, "name is 'layer'"),
        ({"rank": 1}, ValueError, "rank is 1; it needs to be below nranks, which is 1"),
        ({"nranks": 0}, ValueError, "nranks is 0"),
        ({"group": SimpleNamespace(rank=0, nranks=2)}, TypeError, "group is a SimpleNamespace"),
    ],
)
def test_errors_use_paddles_names(changes, error, message):
    given = dict(zip(("query", "key", "value"), qkv((2, 20), (2, 30)), strict=True)) | {ROWS: int_zeros(2, 1, 30, 2)}
    with pytest.raises(error, match=message):
        flashmask_attention(**given | changes)


def test_the_operators_errors_use_its_own_names():
    arrays = qkv((2, 20), (2, 30))
    with pytest.raises(ValueError, match=f"{ROWS} has 3 entries for each key; it needs 1, 2 or 4"):
        flashmask_attention_v2(*arrays, int_zeros(2, 1, 30, 3))
    with pytest.raises(ValueError, match=r"it needs the 2 of k$"):
        flashmask_attention_v2(*arrays, int_zeros(3, 1, 30, 2))
    with pytest.raises(TypeError, match="is_causal is None"):
        flashmask_attention_v2(*arrays, int_zeros(2, 1, 30, 2), is_causal=None)


def test_several_ranks_take_a_mask_over_all_shards(told):
    (q, k, v), rows = qkv((2, 20), (2, 70)), random_ranges(2, KV_HEADS, 20, 140, 2)
    blocks, group = random_blocks(rows, 20), SimpleNamespace(rank=lambda: 1, size=lambda: 2)
    for results in (
        Torch("cpu").call(flashmask_attention_v2, q, k, v, rows, blocks, None, 0.2, True, 1, 2),
        Torch("cpu").call(with_lse, q, k, v, rows, block_mask=blocks, softmax_scale=0.2, causal=True, group=group),
    ):
        assert_masked(*results, q, np.hstack([k, k]), np.hstack([v, v]), dense_mask(rows, True, 20, blocks), scale=0.2)
    assert told == [(1, 2, None), None, (1, 2, group), group]


def test_ranks_with_no_keys_have_upstreams_lse(told):
    _, lse = Torch("cpu").call(flashmask_attention_v2, *qkv((1, 5), (1, 0)), int_zeros(1, 1, 0, 2), nranks=2)
    assert np.isposinf(lse).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (int_zeros(2, 1, 30, 2), f"{ROWS} has 30 columns; .* 30 tokens of key on all 2 ranks"),
        (int_zeros(2, 3, 60, 2), f"{ROWS} has 3 heads"),
        (None, f"nranks is 2, which needs {ROWS}"),
    ],
)
def test_a_rank_sends_its_error_in_place_of_its_shard(told, rows, message):
    with pytest.raises(ValueError, match=message) as raised:
        Torch("cpu").call(flashmask_attention, *qkv((2, 20), (2, 30)), rows, nranks=2)
    assert told == [(0, 2, None), raised.value]


def test_several_ranks_are_never_ignored():
    pytest.importorskip("torch")
    with pytest.raises(RuntimeError, match="init_process_group"):
        flashmask_attention(*qkv((2, 20), (2, 30)), int_zeros(2, 1, 60, 2), nranks=2)
