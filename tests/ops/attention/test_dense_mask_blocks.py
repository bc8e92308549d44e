"""A large dense mask is first sorted into blocks that are hidden, unmasked or mixed."""

import numpy as np
import pytest

from rtc_attn import attention, attention_backward
from tests.support import oracle
from tests.support.arrays import noise
from tests.support.backends import make_backend
from tests.support.oracle import E4M3

TOKENS, HEADS = 200, 4


@pytest.fixture(autouse=True)
def _even_small_masks(monkeypatch, unprepared):
    monkeypatch.setattr("rtc_attn.ops.attention.visible_blocks.MIN_BLOCKS", 2)


def blocky(shape, seed=0):
    """Each block is all false, all true, or one of those but for its last element. Keys 128 to 255 are hidden."""
    rng, blocks = np.random.default_rng(seed), [-(-size // 128) for size in shape[2:]]
    values, flips = (rng.random((*shape[:2], *blocks)) < 0.6 for _ in range(2))
    mask = values.repeat(128, 2).repeat(128, 3)[:, :, : shape[2], : shape[3]].copy()
    corners = [
        np.minimum(128 * np.arange(count) + 127, size - 1) for count, size in zip(blocks, shape[2:], strict=True)
    ]
    mask[:, :, corners[0][:, None], corners[1]] ^= flips
    mask[..., 128:256] = False
    return mask


MASKS = {
    "for each head": blocky((2, HEADS, TOKENS, 512)),
    "for all": blocky((1, 1, TOKENS, 400)),
    "of keys alone": blocky((2, 1, 1, 500)),
    "with unaligned rows": blocky((2, 1, TOKENS, 503)),
    "with an aligned start and a ragged end": blocky((2, 1, TOKENS, 512))[..., :503],
    "transposed": np.asfortranarray(blocky((1, HEADS, TOKENS, 512))),
}


@pytest.mark.parametrize("name", MASKS)
def test_hidden_blocks_are_never_read_and_every_other_element_counts(any_schedule, name):
    mask = MASKS[name]
    q, k, v = noise(0, 2, TOKENS, HEADS, 64), *(noise(seed, 2, mask.shape[3], 2, 64) for seed in (1, 2))
    poisoned = v.copy()
    if any_schedule.has_kernels:  # a probability of 0 would not cancel a NaN
        poisoned[:, 128:256] = np.nan
    out, lse = any_schedule.call(attention, q, k, poisoned, mask=mask, return_lse=True)
    for b, rows in enumerate(np.broadcast_to(mask, (2, HEADS, TOKENS, k.shape[1]))):
        oracle.assert_attends(out[b], q[b], k[b], v[b], q.dtype, mask=rows, causal=False)
        exact = oracle.attend(*(x[b].astype(float) for x in (q, k, v)), mask=rows, causal=False)
        oracle.assert_lse_close(lse[b], exact[1])


@pytest.mark.parametrize(
    ("mask", "rules"),
    [
        (blocky((2, 1, TOKENS, 420)), {"kv_starts": [90, 0], "seq_lens_k": [510, 300], "causal": True}),
        (blocky((2, HEADS, TOKENS, 1)), {"seq_lens_q": [150, 200], "window": (200, 30)}),
    ],
    ids=["shorter than k", "of queries alone"],
)
def test_both_passes_beside_other_rules(device, mask, rules):
    def both_passes(backend, q, k, v):
        out, lse = backend.call(attention, q, k, v, mask=mask, return_lse=True, **rules)
        return out, *backend.call(attention_backward, q, q, k, v, out, lse, mask=mask, **rules)[:3]

    arrays = noise(0, 2, TOKENS, HEADS, 64), noise(1, 2, 640, 2, 64), noise(2, 2, 640, 2, 64)
    exact = both_passes(make_backend("reference"), *(x.astype(np.float64) for x in arrays))
    for got, wanted in zip(both_passes(device, *arrays), exact, strict=True):
        assert np.abs(got.astype(np.float64) - wanted).max() <= 2**-6 * np.abs(wanted).max()  # a few roundings to bf16


def test_fp8_products_take_the_mask_as_it_is(hopper, launches):
    q = noise(0, 1, TOKENS, 2, 128, dtype=E4M3)
    out = hopper.call(attention, q, q, q, mask=np.eye(TOKENS, dtype=bool))
    np.testing.assert_allclose(out.astype(float), q.astype(float), rtol=2**-7)
    assert "dense_mask_blocks" not in launches
