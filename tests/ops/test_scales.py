"""A scale that is missing, or that has two readings, is refused and not guessed."""

import numpy as np
import pytest

import rtc_attn
from tests.support.oracle import BF16, E4M3, INT8, assert_same_bits

INTEGER_CACHES = pytest.mark.parametrize(("dtype", "kv_format"), [(INT8, None), (np.uint8, "uint8_offset")])


def normal(*shape):
    return np.random.default_rng(0).normal(0, 3, shape).astype(BF16)


@INTEGER_CACHES
@pytest.mark.parametrize("absent", ["k_scale", "v_scale"])
def test_floats_need_a_scale_for_an_integer_cache(backend, dtype, kv_format, absent):
    k, caches = normal(3, 2, 32), backend.put(tuple(np.ones((2, 1, 4, 2, 32), dtype)))
    given = (backend.put(k), backend.put(k), *caches, [0, 1, 2])
    scales = {"k_scale": 1.0, "v_scale": 1.0, "kv_format": kv_format}
    with pytest.raises(TypeError, match=f"{absent} was left out and {absent[0]}_cache is .*int8.*{absent}=1.0"):
        rtc_attn.append_kv(*given, **scales | {absent: None})
    assert all((backend.get(cache) == 1).all() for cache in caches)

    rtc_attn.append_kv(*given, **scales)
    whole = np.rint(k.astype(float)) + (128 if kv_format else 0)
    np.testing.assert_array_equal(backend.get(caches[1])[0, :3], whole)


@pytest.mark.parametrize(
    ("latent", "rope", "k_scale", "name"),
    [
        (INT8, BF16, None, "k_scale"),
        (INT8, INT8, (1.0, None), r"k_scale\[1\]"),
        (INT8, BF16, (None, 1.0), r"k_scale\[0\]"),
    ],
)
def test_each_integer_part_of_an_mla_cache_needs_a_scale(latent, rope, k_scale, name):
    cache = np.zeros((1, 4, 512), latent), np.zeros((1, 4, 64), rope)
    with pytest.raises(TypeError, match=f"{name} was left out"):
        rtc_attn.append_mla_kv(normal(2, 576), cache, [0, 1], k_scale=k_scale)


def test_fp8_and_quantised_values_need_no_scale():
    k = normal(3, 2, 32)
    for values in (k.astype(E4M3), k.astype(INT8)):
        cache = np.zeros((1, 3, 2, 32), values.dtype)
        rtc_attn.append_kv(*[k if values.dtype == E4M3 else values] * 2, cache, cache.copy(), [0, 1, 2])
        assert_same_bits(cache[0], values)


def attention_calls(batch, heads, kv_heads):
    """Each kind of attention over 16 keys per sequence, as a function of more keywords."""
    q, k, table = normal(batch, heads, 64), normal(batch, 16, kv_heads, 64), np.arange(batch)[:, None]
    lengths, swapped = [16] * batch, k.swapaxes(1, 2)
    return {
        "attention": lambda **more: rtc_attn.attention(q[:, None], k, k, **more),
        "paged": lambda **more: rtc_attn.paged_attention(q, k, k, table, lengths, **more),
        "HND": lambda **more: rtc_attn.paged_attention(q, swapped, swapped, table, lengths, layout="HND", **more),
        "mla": lambda **more: rtc_attn.mla_attention(q, k, table, lengths, v_dim=32, scale=0.1, **more),
    }


every_call = pytest.mark.parametrize("call", attention_calls(1, 1, 1))


@every_call
def test_an_integer_output_needs_a_scale(call):
    attend = attention_calls(2, 4, 2)[call]
    with pytest.raises(TypeError, match="out_scale was left out and out is int8"):
        attend(out_dtype="int8")
    np.testing.assert_array_equal(attend(out_dtype="int8", out_scale=1.0), np.rint(attend(out_dtype="fp64")))


@every_call
@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
def test_a_column_of_scales_is_refused_if_there_are_as_many_sequences_as_heads(call, name):
    name = "k_scale" if (call, name) == ("mla", "v_scale") else name
    attend, column = attention_calls(2, 4, 2)[call], np.array([[0.5], [2]], np.float32)
    with pytest.raises(
        ValueError, match=rf"{name} .*\[2, 1\].* 2 sequences or for each of the 2 heads.*\[B, Hk\].*\[Hk\]"
    ):
        attend(**{name: column})
    assert_same_bits(attend(**{name: column[:, 0]}), attend(**{name: np.tile(column.T, (2, 1))}))


@every_call
def test_so_is_a_column_that_could_have_a_scale_for_each_query_head(call):
    with pytest.raises(ValueError, match=r"q_scale .* 4 sequences or for each of the 4 heads.* axes of q"):
        attention_calls(4, 4, 2)[call](q_scale=np.ones((4, 1), np.float32))


@every_call
@pytest.mark.parametrize(("batch", "kv_heads"), [(3, 2), (4, 1)])
def test_a_column_with_one_reading_has_a_scale_for_each_sequence(call, batch, kv_heads):
    attend, column = attention_calls(batch, 4, kv_heads)[call], np.arange(1, batch + 1, dtype=np.float32)[:, None]
    assert_same_bits(attend(q_scale=column), attend(q_scale=np.tile(column, (1, kv_heads))))


def test_block_attention_refuses_such_a_column_too():
    cache, column = np.zeros((2, 16, 2, 64), INT8), np.ones((2, 1), np.float32)
    with pytest.raises(ValueError, match=r"k_scale .* 2 sequences or for each of the 2 heads"):
        rtc_attn.block_attention(normal(2, 512), cache, cache.copy(), [[0], [1]], [1, 1], k_scale=column, v_scale=1.0)
