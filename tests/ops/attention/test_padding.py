"""Head sizes that the kernels do not take. The case lists of prefill and the backward pass have the ordinary calls."""

from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import Kernels, attention, attention_backward
from rtc_attn.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache
from tests.support import oracle
from tests.support.oracle import BF16
from tests.support.prefill_cases import UnpagedInputs, fp8, wide
from tests.support.programs import program_of


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(BF16)


@pytest.mark.parametrize(("head_dim", "v_dim", "copies"), [(64, 64, 0), (60, 64, 4), (64, 60, 3), (60, 60, 7)])
def test_only_the_arrays_that_need_it_are_copied(head_dim, v_dim, copies):
    """An input takes a copy and a fill, and the result a copy."""
    shapes = {"q": (2, 300, 8, head_dim), "k": (2, 300, 2, head_dim), "v": (2, 300, 2, v_dim)}
    kernels = [launch.spec.kernel for launch in program_of("sm_90a", "attention", {"num_splits": 1}, **shapes).launches]
    assert sorted(kernels) == ["convert"] * copies + ["prefill_hopper"]


def test_fp8_products(backend):
    inputs = UnpagedInputs(fp8(wide("head 120/113", (120, 113))))
    inputs.check_fp8(*inputs.run(backend))


def test_out_may_be_q_and_the_channels_beside_it_are_left_alone(backend):
    inputs = UnpagedInputs(wide("head 60", (60, 60)))
    rows = np.concatenate([inputs.args[0], np.full((2, 40, 2, 4), 7, BF16)], -1)
    memory = backend.allocate(rows.nbytes)
    backend.write(memory, 0, rows.view(np.uint8).ravel())
    q, keywords = backend.view(memory, 0, (2, 40, 2, 60), rows.strides, BF16), inputs.keywords
    attention(q, *map(backend.put, inputs.args[1:]), out=q, **{name: backend.put(x) for name, x in keywords.items()})
    after = backend.get(backend.dense_view(memory, 0, rows.shape))
    inputs.check(after[..., :60], None)
    assert (after[..., 60:] == 7).all()


def test_replayed_plans_pad_every_batch_size(device):
    for count in range(1, 8):
        case = replace(wide("head 60", (60, 60)), lengths=(50,) * count)
        UnpagedInputs(case).run_and_check(device)


def test_no_keys_give_zeros_and_gradients_of_zero(backend):
    q, k = backend.put(normal(2, 40, 4, 60)), backend.put(normal(2, 0, 2, 60))
    out, lse = attention(q, k, k, return_lse=True)
    oracle.assert_empty(backend.get(out), backend.get(lse))
    assert (backend.get(attention_backward(q, q, k, k, out, lse).dq) == 0).all()


def test_flash_attentions_qv_is_padded_like_v(backend):
    q, k, v, qv = normal(1, 20, 8, 60), normal(1, 30, 2, 60), normal(1, 30, 2, 59), normal(1, 20, 8, 59)
    out = backend.call(flash_attn_func, q, k, v, qv=qv, causal=True)
    oracle.assert_attends(out[0], np.concatenate([q, qv], -1)[0], np.concatenate([k, v], -1)[0], v[0], BF16)


def test_a_cache_without_pages_is_not_padded_either():
    with pytest.raises(ValueError, match="head size of k_cache is 60; bf16 needs a multiple of 8"):
        flash_attn_with_kvcache(normal(1, 1, 8, 60), normal(1, 30, 2, 60), normal(1, 30, 2, 60))


def test_the_kernels_of_an_unpaged_shape_are_those_of_the_padded_one():
    odd, padded = (Kernels.of_shape("sm_80", head_dim=size, block_size=None) for size in (100, 104))
    assert [kernel.label for kernel in odd] == [kernel.label for kernel in padded]
