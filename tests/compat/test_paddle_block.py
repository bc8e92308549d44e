"""Paddle's block_multihead_attention, against the oracle of block_attention with Paddle's rules put in."""

import numpy as np
import pytest

from rtc_attn.compat.paddle import blha_get_max_len
from tests.support.arrays import starts_of
from tests.support.backends import Emulated
from tests.support.block_cases import HEAD_DIM, HEADS, KV_HEADS, WIDTH, PaddleLayer, angles
from tests.support.oracle import BF16, E4M3, INT8, UINT8, assert_attends, assert_same_bits
from tests.support.rounding import real, steps_apart, to_bytes, to_half

LAYERS = {
    "neox": {},
    "interleaved, with a prefix": {"interleaved": True, "prefix": 5},
    "static uint8": {"kv_dtype": UINT8, "interleaved": True, "int32": True},
    "dynamic uint8, with a prefix": {"kv_dtype": UINT8, "dynamic": True, "prefix": 18},
}


@pytest.mark.parametrize("name", LAYERS)
def test_prompts_decodes_and_idle_sequences(backend, name):
    layer = PaddleLayer(backend, **LAYERS[name])
    for counts in ((24, 0, 0), (1, 1, 0), (0, 1, 9), (1, 1, 1)):
        layer.step(counts)
    layer.step((1, 0, 1), host={"max_enc_len_this_time": np.zeros(1, np.int32)})
    if layer.is_dynamic:
        np.testing.assert_allclose([backend.get(side) for side in layer.quant_scales], 1 / layer.scales, rtol=1e-6)


@pytest.mark.parametrize("name", ["neox", "interleaved, with a prefix"])
def test_prompts_are_right_in_a_step_that_was_told_of_none(backend, name):
    """As when a graph that was captured on decodes replays with prompts."""
    layer = PaddleLayer(backend, **LAYERS[name])
    for counts in ((24, 0, 0), (1, 1, 9)):
        layer.step(counts, host={"max_enc_len_this_time": 0})


def test_a_prompt_in_a_skipped_prefill_is_a_fault(backend):
    layer, host = PaddleLayer(backend, 1, kv_dtype=UINT8), {"max_enc_len_this_time": 0}
    if backend.has_kernels:
        assert np.isnan(real(layer.call(layer.draw(3), (3,), host))).all()
    else:
        with pytest.raises(ValueError, match="a max_enc_len_this_time of 0 allows at most 0"):
            layer.call(layer.draw(3), (3,), host)
    assert (layer.stored() == 0x7F).all()


@pytest.mark.parametrize("kv_dtype", [BF16, UINT8], ids=str)
def test_masks(backend, kv_dtype):
    layer = PaddleLayer(backend, kv_dtype=kv_dtype, prefix=3)
    for counts, heads, host in (((20, 0, 0), 1, None), ((1, 1, 6), HEADS, None), ((1, 1, 1), 1, 0)):
        mask, tgt_mask = (layer.rng.normal(size=(3, heads, rows, 26)).astype(BF16) for rows in (22, 1))
        mask[..., 1::4] = tgt_mask[..., 1::4] = -1e4
        layer.step(counts, mask=mask, tgt_mask=tgt_mask, host={"max_enc_len_this_time": host})


def test_qkv_gets_its_bias_in_place_and_prompts_their_rotation(backend):
    layer = PaddleLayer(backend)
    layer.step((3, 0, 2))
    qkv = layer.draw(5)
    layer.step((1, 4, 0), qkv)
    expected = np.concatenate([layer.biased(qkv[:1]), layer.projected(qkv[1:], 0)])
    assert steps_apart(layer.qkv_after, expected.reshape(5, WIDTH).astype(BF16)) <= 1


def test_a_neox_decode_reads_both_halves_of_its_own_row_of_the_table(backend):
    layer = PaddleLayer(backend, 2)
    layer.step((2, 3))
    table, qkv = layer.rng.uniform(-1, 1, (2, 2, 4, 1, HEAD_DIM)).astype(np.float32), layer.draw(2)
    layer.call(qkv, (1, 1), rope_emb=table)
    for sequence, position in enumerate((2, 3)):
        k, (cos, sin) = layer.biased(qkv)[sequence, HEADS:-KV_HEADS], table[:, sequence, position]
        expected = k * cos + np.hstack([-k[:, HEAD_DIM // 2 :], k[:, : HEAD_DIM // 2]]) * sin
        assert steps_apart(layer.stored()[0, sequence, position], expected.astype(BF16)) <= 1


def test_an_interleaved_decode_takes_its_angles_from_rope_theta(backend):
    """At a late position, in a table that names one page all along."""
    layer, position = PaddleLayer(backend, 1, interleaved=True), 4000
    qkv, table = np.tile([1, 0], (1, WIDTH // 2)).astype(BF16), np.full((1, 256), layer.table[0, 0])
    lengths = {"seq_lens_encoder": np.array([0]), "seq_lens_decoder": np.array([position])}
    layer.call(qkv, (1,), **lengths, block_tables=table, qkv_bias=None, rope_theta=5e5)
    theta = angles(position + 1, HEAD_DIM // 2, 5e5)[-1]
    expected = np.stack([np.cos(theta), np.sin(theta)], axis=1).ravel()
    assert steps_apart(layer.stored()[0, 0, 0, 0], expected.astype(BF16)) <= 1


@pytest.mark.parametrize(
    ("keywords", "prompt_rule"),
    [
        ({"quant_round_type": 0}, (False, -127, 127)),
        ({"quant_min_bound": -20.0, "quant_max_bound": 25.0}, (True, -20, 25)),
        ({"quant_min_bound": -448.0, "quant_max_bound": 448.0}, (True, -127, 127)),
    ],
)
def test_a_prompt_rounds_as_asked_and_a_decode_to_even(backend, keywords, prompt_rule):
    layer = PaddleLayer(backend, 2, kv_dtype=UINT8)
    layer.step((1, 0))
    layer.quant_scales = [backend.put(np.full(KV_HEADS, 0.5, np.float32))] * 2
    values = np.r_[np.arange(-61, 63, 2), -600, 600]
    layer.call(np.resize(values, (2, WIDTH)).astype(BF16), (1, 1), qkv_bias=None, rope_emb=None, **keywords)
    np.testing.assert_array_equal(layer.stored()[1, 0, 1, 0], to_bytes(values / 2, UINT8, False, -127, 127))
    np.testing.assert_array_equal(layer.stored()[1, 1, 0, 0], to_bytes(values / 2, UINT8, *prompt_rule))


def test_after_an_all_zero_prompt_the_scales_are_finite_and_a_new_token_is_still_seen(backend):
    layer = PaddleLayer(backend, 1, kv_dtype=UINT8, dynamic=True)
    plain, qkv = {"qkv_bias": None, "rope_emb": None}, layer.draw(1)
    assert not layer.call(np.zeros((2, WIDTH), BF16), (2,), **plain).any()
    assert (layer.stored()[:, 0, :2] == 128).all()
    assert np.isfinite([backend.get(scale) for scale in layer.quant_scales + layer.device_scales]).all()

    out = layer.call(qkv, (1,), **plain, seq_lens_encoder=np.array([0]), seq_lens_decoder=np.array([2]))
    q, *new = np.split(real(qkv).reshape(1, -1, HEAD_DIM), [HEADS, HEADS + KV_HEADS], axis=1)
    assert_attends(out.reshape(q.shape), q, *(np.pad(x, [(2, 0), (0, 0), (0, 0)]) for x in new), BF16)


@pytest.mark.parametrize(("bound", "dtype"), [(127.0, INT8), (448.0, E4M3)])
@pytest.mark.parametrize("kv_dtype", [BF16, UINT8], ids=str)
def test_the_output_stage(backend, kv_dtype, bound, dtype):
    plain, staged = (PaddleLayer(backend, kv_dtype=kv_dtype) for _ in range(2))
    for layer in (plain, staged):
        layer.step((2, 0, 0))
    shift, smooth = plain.rng.normal(size=(2, HEADS * HEAD_DIM)).astype(BF16)
    qkv, stage = plain.draw(8), {"out_shift": shift, "out_smooth": smooth}
    out = staged.call(qkv, (1, 7, 0), **stage, out_scale=0.25, quant_max_bound=bound, quant_min_bound=-100.0)
    y = to_half(to_half(real(plain.step((1, 7, 0), qkv, **stage)) + real(shift), BF16) * real(smooth), BF16)
    assert out.dtype == dtype
    assert steps_apart(out, to_bytes(np.clip(y * bound / 4, -100, bound), dtype, ties_away=True)) <= 1


@pytest.mark.parametrize("kv_dtype", [BF16, UINT8], ids=str)
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seq_lens_decoder": np.array([0, 4])}, "a seq_lens_encoder of 9 and a seq_lens_decoder of 4"),
        ({"seq_lens_encoder": np.array([3, 2**40])}, "9 rows of qkv"),
        ({"seq_lens_encoder": np.array([3, 0]), "seq_lens_decoder": np.array([0, -(2**63)])}, "9 rows of qkv"),
        ({"seq_lens_encoder": np.array([3, 0]), "seq_lens_decoder": np.array([0, 4])}, "decoding allows at most 1"),
        ({"mask": np.triu(np.full((2, 1, 3, 9), -np.inf, BF16), 1)}, "9 new tokens; mask allows at most 3"),
    ],
)
def test_lengths_that_disagree_spoil_their_own_sequence_alone(backend, kv_dtype, keywords, message):
    layer = PaddleLayer(backend, 2, kv_dtype=kv_dtype)
    qkv = layer.draw(12)
    if backend.has_kernels:
        out = layer.call(qkv, (3, 9), **keywords)
        assert np.isnan(real(out[3:])).all()
        layer.check(out[:3], qkv[:3], (3, 0))
    else:
        with pytest.raises(ValueError, match=f"sequence 1 has .*{message}"):
            layer.call(qkv, (3, 9), **keywords)


def test_hostile_indices_cause_no_stray_access(device):
    layer, rng = PaddleLayer(device, 4, kv_dtype=UINT8, dynamic=True, prefix=2), np.random.default_rng(2)
    extremes = [-(2**63), -(2**31), -1, 2**30, 2**31 - 1, 2**32 + 1, 2**63 - 1]
    arrays = {"block_tables": layer.table[[0, 1, 2, 2]], "cu_seqlens_q": starts_of((5, 1, 1, 7))}
    arrays |= {"seq_lens_encoder": np.array([5, 0, 0, 7]), "seq_lens_decoder": np.array([0, 93, 6, 0])}
    masks = {"mask": np.zeros((4, 1, 7, 9), BF16), "tgt_mask": np.zeros((4, 1, 1, 96), BF16)}
    for _ in range(8):
        spoiled = {n: np.where(rng.random(x.shape) < 0.25, rng.choice(extremes, x.shape), x) for n, x in arrays.items()}
        layer.call(layer.draw(14), (5, 1, 1, 7), **spoiled, **masks)
    assert (layer.stored()[:, 3] == 0x7F).all()


@pytest.mark.parametrize(
    ("kv_dtype", "keywords", "message"),
    [
        (BF16, {"block_size": 64}, "block_size is 64"),
        (BF16, {"value_cache": np.zeros((18, 2, 16, 64), UINT8)}, "value_cache has the dtype uint8"),
        (BF16, {"compute_dtype": "fp16"}, "compute_dtype is 'fp16'"),
        (BF16, {"qkv": np.zeros((3, WIDTH), np.int32), "compute_dtype": "default"}, "compute_dtype"),
        (BF16, {"qkv": np.zeros((3, WIDTH), np.int32)}, "qkv_out_scale was left out"),
        (BF16, {"qkv": np.zeros((3, WIDTH + 1), BF16)[:, 1:]}, "qkv starts 2 bytes past"),
        (BF16, {"cache_k_quant_scales": np.ones(2, np.float32)}, "cache_k_quant_scales was given"),
        (UINT8, {"cache_v_dequant_scales": None}, "cache_v_dequant_scales is None"),
        (UINT8, {"use_dynamic_cachekv_quant": True}, r"cache_k_quant_scales has the shape \[2\]"),
        (BF16, {"use_neox_style": False}, "rope_emb has the shape"),
        (BF16, {"quant_round_type": 2}, "quant_round_type is 2"),
        (BF16, {"out_scale": 1.0, "quant_max_bound": 100.0}, "quant_max_bound is 100.0"),
        (BF16, {"seq_lens_encoder": np.zeros(2, np.int32)}, "seq_lens_encoder has the shape"),
        (BF16, {"tgt_mask": np.zeros((3, 3, 1, 9), BF16)}, "tgt_mask has the shape"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_write(kv_dtype, keywords, message):
    PaddleLayer(Emulated("sm_90a"), kv_dtype=kv_dtype).assert_refuses(message, **keywords)


def test_the_longest_lengths_come_to_the_host(backend):
    prompts, cached = np.array([[0], [7], [3], [99]], np.int32), np.array([[12], [0], [0], [99]], np.int32)
    for batch_size in (3, backend.put(np.ones(3, np.int32))):
        longest = blha_get_max_len(backend.put(prompts), backend.put(cached), batch_size)
        assert_same_bits(np.stack(longest), np.array([[7], [12]], np.int32))
    with pytest.raises(ValueError, match="seq_lens_encoder has 4 lengths; it needs the 5 of batch_size"):
        blha_get_max_len(prompts, cached, 5)
