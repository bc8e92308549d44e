"""sparse_attention."""

import numpy as np
import pytest

from rtc_attn import paged_attention, sparse_attention
from tests.support import oracle
from tests.support.arrays import int_zeros, zeros
from tests.support.decode_cases import by_name
from tests.support.programs import program_of
from tests.support.sparse_cases import ATTENTION, MORE_ATTENTION, AttentionInputs, Case


@by_name(ATTENTION + MORE_ATTENTION)
def test_case(backend, case):
    AttentionInputs(case).run_into_junk_and_check(backend)


def test_a_list_of_all_blocks_gives_dense_attention(backend):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape).astype(oracle.BF16) for shape in ((2, 3, 8, 64), *[(9, 16, 2, 64)] * 2))
    batch, blocks = (np.array([[3, 1, 4, 5], [2, 6, 0, 8]]), np.array([60, 17])), np.tile(np.arange(8)[::-1], (2, 3, 1))
    sparse = backend.call(sparse_attention, q, k, v, *batch, blocks, index_block=8, out_dtype="fp32")
    np.testing.assert_allclose(sparse, paged_attention(q, k, v, *batch, out_dtype="fp32"), atol=2**-7)


def test_arrays_whose_tokens_are_not_evenly_spaced(backend):
    def spaced(x):
        return np.concatenate([x, x], axis=1)[:, : x.shape[1]]

    inputs = AttentionInputs(Case("spaced", q_len=3, q_scales="token"))
    inputs.args[0], inputs.args[-1] = spaced(inputs.args[0]), spaced(inputs.args[-1])
    inputs.run_and_check(backend, out=spaced(inputs.blank_out()), q_scale=spaced(inputs.keywords["q_scale"]))


def test_empty_lists_and_rows_outside_every_sequence_see_nothing(backend):
    arrays = zeros(3, 8, 64) + 1, zeros(1, 16, 2, 64) + 1, zeros(1, 16, 2, 64) + 1, int_zeros(1, 1), np.array([9])
    keywords = {"cu_seqlens_q": np.array([0, 2]), "return_lse": True}
    oracle.assert_empty(*backend.call(sparse_attention, *arrays, int_zeros(3, 0), **keywords))
    out, lse = backend.call(sparse_attention, *arrays, int_zeros(3, 5), **keywords)
    assert (out[:2] == 1).all()
    oracle.assert_empty(out[2], lse[2])


@pytest.mark.parametrize("fault", ["page", "length"])
def test_a_bad_page_or_length_spoils_its_own_sequence_alone(backend, fault):
    inputs = AttentionInputs(Case("bad", lengths=(70, 90), index_block=16))
    good, _ = inputs.run(backend)
    inputs.args[3 if fault == "page" else 4][1] = 1 << 20
    if not backend.has_kernels:
        with pytest.raises(ValueError, match=r"sequence 1 (lists a key on block_table|has a length)"):
            inputs.run(backend)
        return
    out, _ = inputs.run(backend)
    oracle.assert_same_bits(out[0], good[0])
    assert np.isnan(out[1].astype(np.float32)).all()


def test_with_batch_invariant_a_token_has_the_same_bits_alone(device):
    inputs = AttentionInputs(Case("alone", lengths=(900, 500, 30), entries=600, options={"batch_invariant": True}))
    together, _ = inputs.run(device)
    inputs.args = [x if n in (1, 2) else x[1:2] for n, x in enumerate(inputs.args)]
    oracle.assert_same_bits(inputs.run(device)[0][0], together[1])


@pytest.mark.parametrize(
    ("indices", "keywords", "error", "message"),
    [
        (int_zeros(3, 8, 5), {}, ValueError, r"indices has the shape \[3, 8, 5\]; it needs \[3, 2, n\]"),
        (int_zeros(2, 5), {}, ValueError, r"indices has the shape \[2, 5\]"),
        (int_zeros(5), {}, ValueError, r"indices has the shape \[5\]"),
        (zeros(3, 5), {}, TypeError, "indices has the dtype bf16"),
        (int_zeros(3, 5), {"index_block": 0}, ValueError, "index_block is 0"),
        (int_zeros(3, 5), {"index_block": 2**29}, ValueError, "keys in a list; the limit"),
    ],
)
def test_bad_lists_are_refused(indices, keywords, error, message):
    cache = zeros(1, 16, 2, 64)
    with pytest.raises(error, match=message):
        sparse_attention(zeros(3, 8, 64), cache, cache, int_zeros(3, 1), int_zeros(3), indices, **keywords)


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"num_splits": 8}], ids=str)
def test_a_long_prompt_needs_little_scratch(options):
    cache, options = (2048, 16, 4, 128), options | {"index_block": 128, "layout": "NHD", "kv_format": None}
    shapes = {"q": (32768, 64, 128), "k_cache": cache, "v_cache": cache, "indices": (32768, 16)}
    batch = {"block_table": (1, 2048), "seq_lens": (1,), "cu_seqlens_q": (2,)}
    assert program_of("sm_90a", "sparse_attention", options, **shapes, **batch).scratch_bytes < 32 << 20
