"""select_keys."""

import numpy as np
import pytest

import rtc_attn
from rtc_attn import select_keys
from tests.support import oracle
from tests.support.arrays import int_zeros, noise, zeros
from tests.support.decode_cases import by_name
from tests.support.internals import forget_prepared_calls
from tests.support.oracle import BF16, E4M3, UINT8
from tests.support.sparse_cases import MORE_SELECTION, SELECTION, SelectionCase, SelectionInputs


@by_name(SELECTION + MORE_SELECTION)
def test_case(backend, case):
    SelectionInputs(case).run_into_junk_and_check(backend)


def selected_among(backend, scores, topk):
    """The keys are ones, and their scales make the scores."""
    q, weights = zeros(1, 6, 64), np.array([[1, -1, 0, 0, 0, 0]], np.float32)
    q[0, :2, 0] = 1, -1
    batch = int_zeros(1, 1), np.array([len(scores)])
    k, k_scale = zeros(1, len(scores), 64) + 1, np.asarray(scores, np.float32)[None]
    return backend.call(select_keys, q, k, weights, *batch, topk=topk, k_scale=k_scale)[0].tolist()


@pytest.mark.parametrize("first_bits", [0x3F800000, 0xBF800000, 0x3F8003F0, 0x3F9FFFF0])
@pytest.mark.parametrize("values", [1, 40])
def test_equal_scores_and_scores_that_differ_in_their_last_bits(backend, first_bits, values):
    scores = (first_bits + np.random.default_rng(0).integers(values, size=10_001)).astype(np.uint32).view(np.float32)
    assert selected_among(backend, scores, 2048) == sorted(np.argsort(-scores, kind="stable")[:2048])


def test_both_zeros_are_equal_and_nan_is_highest(backend):
    assert selected_among(backend, [-0.0, -1e30, 0.0, -0.0, np.nan, 1e30, -np.nan, 0.0], 5) == [0, 2, 4, 5, 6]


def test_real_numbers_give_the_top_k_to_the_rounding_of_fp32(backend):
    inputs, rng = SelectionInputs(SelectionCase("normal", lengths=(2000, 700), topk=200)), np.random.default_rng(0)
    inputs.q[...], inputs.weights[...] = rng.normal(size=inputs.q.shape), rng.normal(size=inputs.weights.shape)
    inputs.keys = [(rng.normal(size=keys.shape).astype(BF16), scale) for keys, scale in inputs.keys]
    inputs.store_keys(rng)
    for chosen, scores in zip(inputs.run(backend), inputs.scores(), strict=True):
        assert len(set(chosen)) == 200
        assert scores[chosen].min() >= np.delete(scores, chosen).max() - 2**-20 * np.abs(scores).max()


def test_a_bf16_query_beyond_the_range_of_fp16(backend):
    inputs = SelectionInputs(SelectionCase("large", kv_dtype=E4M3))
    inputs.q *= BF16.type(2.0**40)
    inputs.run_into_junk_and_check(backend)


def test_tokens_take_turns_at_a_bounded_scratch(device, monkeypatch, launches):
    monkeypatch.setattr("rtc_attn.ops.select_keys.launch.MAX_SCORE_BYTES", 20_000)
    forget_prepared_calls(monkeypatch, "select_keys")
    SelectionInputs(SelectionCase("turns", q_len=3)).run_into_junk_and_check(device)
    scoring = launches.get("score_keys") or launches["score_keys_hopper"]
    assert (launches["top_keys"].scores.first_token, scoring.tokens) == (16, 2)


@pytest.mark.parametrize("fault", ["page", "length"])
def test_a_token_with_a_bad_page_or_length_gets_no_key(backend, fault):
    inputs = SelectionInputs(SelectionCase("bad", lengths=(300, 900)))
    if fault == "page":
        inputs.args[3][1, 30] = 1 << 20
    else:
        inputs.args[4][1] = 1 << 20
    if backend.has_kernels:
        assert inputs.run(backend).tolist() == [inputs.expected()[0].tolist(), [-1] * 40]
    else:
        with pytest.raises(ValueError, match="sequence 1 has"):
            inputs.run(backend)


def test_a_bad_page_spares_the_tokens_before_it(device):
    inputs = SelectionInputs(SelectionCase("bad", lengths=(322,), q_len=4))
    expected = np.reshape(inputs.expected(), (4, 40)).tolist()
    inputs.args[3][0, 20] = -1
    assert np.reshape(inputs.run(device), (4, 40)).tolist() == [*expected[:2], [-1] * 40, [-1] * 40]


def test_the_result_feeds_both_sparse_calls(unemulated):
    inputs = SelectionInputs(SelectionCase("feeds", lengths=(300, 20), q_len=(2, 1)))
    table, lengths, starts = *inputs.args[3:], inputs.keywords["cu_seqlens_q"]
    q, cache, indices = noise(0, 3, 16, 576), noise(1, len(inputs.args[1]), 16, 576), inputs.run(unemulated)
    batch = {"block_table": table, "cu_seqlens_q": starts, "scale": 0.05}
    latent = unemulated.call(rtc_attn.sparse_mla_attention, q, cache, indices, **batch)
    heads = (cache[:, :, None, :64].copy(),) * 2
    plain = unemulated.call(rtc_attn.sparse_attention, q[..., :64], *heads, seq_lens=lengths, indices=indices, **batch)
    for token, (row, listed) in enumerate(zip((0, 0, 1), indices, strict=True)):
        keys = cache[table[row, listed[listed >= 0] // 16], listed[listed >= 0] % 16, None]
        for got, width, v_dim in ((latent, 576, 512), (plain, 64, 64)):
            qkv = q[None, token, :, :width], keys[..., :width], keys[..., :v_dim]
            oracle.assert_attends(got[None, token], *qkv, BF16, scale=0.05)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk": 0}, ValueError, "topk is 0"),
        ({"weights": zeros(3, 4)}, TypeError, "weights has the dtype bf16"),
        ({"weights": np.ones((3, 5), np.float32)}, ValueError, r"weights has the shape \[3, 5\]; it needs \[3, 4\]"),
        ({"k_cache": zeros(2, 16, 2, 64)}, ValueError, "k_cache has 2 heads"),
        ({"k_cache": zeros(2, 16, 32)}, ValueError, "k_cache has a head size of 32"),
        ({"k_cache": np.zeros((2, 16, 68), UINT8)}, TypeError, "kv_format needs to say what it holds: deepgemm"),
        ({"kv_format": "deepgemm"}, TypeError, "k_cache has the dtype bf16; it needs uint8"),
        ({"k_cache": np.zeros((2, 16, 64), UINT8), "kv_format": "deepgemm"}, ValueError, "less its 4 bytes of scale"),
        ({"k_cache": np.zeros((2, 16, 80), UINT8)[..., :68], "kv_format": "deepgemm"}, ValueError, "contiguous"),
        ({"k_cache": np.zeros((2, 16, 68), UINT8), "kv_format": "deepgemm", "k_scale": 1.0}, ValueError, "their own"),
        ({"k_scale": np.ones(16, np.float32)}, ValueError, r"k_scale has the shape \[16\]; it needs one value, or"),
        ({"q_scale": np.ones((3, 4, 64), np.float32)}, ValueError, "q_scale has the shape"),
        ({"out": int_zeros(3, 7)}, ValueError, r"out has the shape \[3, 7\]"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    good = {"q": zeros(3, 4, 64), "k_cache": zeros(2, 16, 64), "weights": np.ones((3, 4), np.float32), "topk": 8}
    with pytest.raises(error, match=message):
        select_keys(**good | change, block_table=int_zeros(3, 1), seq_lens=int_zeros(3))


def test_out_may_not_overlap_the_table():
    arrays, table = (zeros(3, 4, 64), zeros(2, 16, 64), np.ones((3, 4), np.float32)), int_zeros(3, 4)
    with pytest.raises(ValueError, match=r"out .*block_table"):
        select_keys(*arrays, table, int_zeros(3), topk=4, out=table)
