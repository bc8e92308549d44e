"""mla_attention against the oracle."""

import numpy as np
import pytest

from rtc_attn import attention, mla_attention
from tests.support import oracle
from tests.support.backends import Reference, Torch
from tests.support.decode_cases import by_name
from tests.support.mla_cases import DENSE, SCALE, Case, Inputs, each_case_on_its_back_ends
from tests.support.oracle import BF16


@each_case_on_its_back_ends(DENSE)
def test_case(any_schedule, case):
    Inputs(case).run_into_junk_and_check(any_schedule)


@by_name([case for case in DENSE if len(case.emulated) < 3])
def test_each_type_on_cpu_tensors(case):
    Inputs(case).run_and_check(Torch("cpu"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_cpu_path_takes_wide_floats(dtype):
    Inputs(Case("wide", dtype=np.dtype(dtype))).run_and_check(Reference())


def test_the_cpu_path_takes_a_scale_for_each_value():
    inputs = Inputs(Case("each value", dtype=np.dtype(np.float64)))
    k_scale = np.exp2(inputs.rng.integers(-3, 4, inputs.args[1].shape)).astype(np.float32)
    inputs.args[1] = inputs.args[1] / k_scale
    inputs.run_and_check(Reference(), k_scale=k_scale)


def test_absorbed_mla_equals_attention_over_expanded_keys_and_values(any_schedule):
    """Each head's key is (w_k @ latent, rope) and its value w_v @ latent. MLA moves w_k into q and w_v after the sum.

    q_nope and w_k are small integers over a power of two, so their product is exact in bf16.
    """
    rng, heads, q_len, length = np.random.default_rng(0), 8, 2, 96
    q_nope, w_k = rng.integers(-2, 3, (1, q_len, heads, 128)), rng.integers(-1, 2, (heads, 128, 512)) / 16
    w_v = rng.normal(size=(heads, 128, 512)) / 512**0.5
    q_rope, cache = rng.normal(size=(1, q_len, heads, 64)).astype(BF16), rng.normal(size=(length, 576)).astype(BF16)
    latent, rope = np.split(cache.astype(np.float64), [512], axis=1)

    q = np.concatenate([q_nope, q_rope.astype(np.float64)], axis=-1)
    k = np.concatenate([np.einsum("hdc,jc->jhd", w_k, latent), np.repeat(rope[:, None], heads, axis=1)], axis=-1)
    v = np.einsum("hdc,jc->jhd", w_v, latent)
    expanded, expanded_lse = attention(q, k[None], v[None], causal=True, return_lse=True)

    absorbed = np.einsum("bqhd,hdc->bqhc", q_nope, w_k).astype(BF16)
    arrays = ((absorbed, q_rope), cache.reshape(6, 16, 576), np.arange(6)[None], np.array([length]))
    out, lse = any_schedule.call(mla_attention, *arrays, scale=SCALE, return_lse=True)
    whole_q, keys = np.concatenate(arrays[0], axis=-1)[0].astype(np.float64), cache[:, None].astype(np.float64)
    plain = oracle.attend(whole_q, keys, keys[..., :512], BF16, scale=SCALE)[0].astype(BF16)
    ours, plain = (np.einsum("qhc,hdc->qhd", x.astype(np.float64), w_v) for x in (out[0], plain))
    oracle.assert_as_good_as_plain(ours, expanded[0], plain)
    oracle.assert_lse_close(lse, expanded_lse)
