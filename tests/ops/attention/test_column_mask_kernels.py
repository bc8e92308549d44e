"""The kernels under a ColumnMask, against the oracle under the dense mask that FlashMask's rules give."""

from dataclasses import dataclass

import numpy as np
import pytest

from rtc_attn import ColumnMask, attention
from tests.support import oracle
from tests.support.arrays import junk
from tests.support.column_masks import FORMS, dense_without_causal, ranges_in_runs
from tests.support.decode_cases import Case, full_bias, sinks, slopes
from tests.support.oracle import BF16, E4M3, FP16, assert_attends, assert_empty
from tests.support.prefill_cases import OPEN, UnpagedInputs, long


@dataclass(frozen=True)
class Masked:
    case: Case
    causal: bool = False
    width: int = 4
    heads: int = 1
    run: int = 170
    sequences: int = 0  # 0 for one each
    blocks: type | None = None
    dtype: type = np.int32


def masked(name, lengths=(700, 333), q_len=200, options=OPEN, mask=None, **more):
    return Masked(long(name, lengths, q_len, options=options, **more), **mask or {})


CASES = [
    *(
        masked(f"causal={causal}, {width} entries, runs of {run}", mask={"causal": causal, "width": width, "run": run})
        for causal, width in FORMS
        for run in (1, 170)
    ),
    masked("a head for each KV head", mask={"heads": 2, "sequences": 1, "dtype": np.int64}),
    masked("a head for each query head", mask={"heads": 4, "width": 2}),
    masked("gqa 7", heads=(7, 1), q_len=90),
    masked("more queries than keys", lengths=(130, 1, 0), q_len=300, mask={"causal": True, "width": 2, "run": 40}),
    masked("one query", lengths=(3000,), q_len=1),
    masked("three splits", lengths=(1500, 200), q_len=70, options={"num_splits": 3, **OPEN}),
    masked("window and padding", padding=(37, 5), options={"window": (170, 20), **OPEN}),
    masked("negative scale and sinks", options={"scale": -0.2, **OPEN}, arrays={"sinks": sinks(BF16)}),
    masked("batch invariant", options={"batch_invariant": True, **OPEN}),
    masked("blocks", q_len=300, mask={"blocks": np.int32, "heads": 2}),
    masked("blocks of bool, gqa 3", q_len=300, heads=(3, 1), mask={"blocks": bool, "causal": True, "width": 2}),
    masked("blocks of int64", lengths=(5000,), q_len=130, heads=(1, 1), mask={"blocks": np.int64, "run": 2000}),
    masked("softcap, ALiBi and 8-bit keys", kv_dtype=E4M3, kv_scales="token", options={"softcap": 3.0, **OPEN},
           arrays={"alibi_slopes": slopes}),
]  # fmt: skip
# Each of these has a kernel of its own.
OTHER_KERNELS = [
    masked("llama", heads=(8, 2), dims=(128, 128), mask={"causal": True, "width": 1}),
    masked("fp16", dtype=FP16, dims=(128, 128), mask={"blocks": np.int32}),
    masked("head 192/128", dims=(192, 128), mask={"blocks": np.int32}),
    masked("head 256", dims=(256, 256), mask={"blocks": np.int32}),
    masked("head 512", dims=(512, 512), heads=(2, 1)),
    masked("bias", arrays={"bias": full_bias}, mask={"blocks": np.int32}),
    masked("fp8", dtype=E4M3, kv_dtype=E4M3, kv_scales="sequence", q_scales="sequence"),
]


def check(backend, spec):
    case, inputs = spec.case, UnpagedInputs(spec.case)
    rng, keys, count = inputs.rng, inputs.args[1].shape[1], len(case.lengths)
    ranges = ranges_in_runs(rng, (spec.sequences or count, spec.heads, keys, spec.width), case.q_len, spec.run)
    ranges = np.asfortranarray(ranges, spec.dtype)
    blocks = None
    if spec.blocks:
        blocks = (rng.random((*ranges.shape[:2], -(-case.q_len // 128), -(-keys // 128))) < 0.6).astype(spec.blocks)
    out, lse = inputs.run(backend, mask=ColumnMask(backend.put(ranges), spec.causal, backend.put(blocks)))

    visible = dense_without_causal(ranges, spec.causal, case.q_len, blocks).repeat(case.heads[0] // spec.heads, axis=1)
    inputs.keywords |= {"mask": np.broadcast_to(visible, (count, *visible.shape[1:])), "causal": spec.causal}
    inputs.check(out, lse)
    assert np.isfinite(lse).any()


@pytest.mark.parametrize("spec", CASES, ids=lambda spec: spec.case.name)
def test_random_masks(any_schedule, spec):
    check(any_schedule, spec)


@pytest.mark.parametrize("spec", OTHER_KERNELS, ids=lambda spec: spec.case.name)
def test_other_types_and_sizes(unemulated, spec):
    check(unemulated, spec)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32).astype(BF16)


@pytest.mark.parametrize("kind", ["ranges", "blocks"])
def test_hidden_tiles_are_never_loaded(any_schedule, kind):
    """Their NaN would spread, whatever its weight. The gaps are longer than a group of tiles, and lie at both ends."""
    rng, length, q_len = np.random.default_rng(0), 128 * 200, 100
    shown = np.isin(np.arange(length) // 128, [35, 36, 38, 150])
    q, k, v = normal(rng, 1, q_len, 2, 64), junk((1, length, 1, 64), BF16), junk((1, length, 1, 64), BF16)
    k[0, shown], v[0, shown] = normal(rng, 2, shown.sum(), 1, 64)
    if kind == "ranges":
        mask = ColumnMask(np.where(shown, q_len, 0)[:, None])
    else:
        mask = ColumnMask(np.full((length, 1), q_len), block_mask=shown[None, ::128])
    if not any_schedule.has_kernels:
        v[0, ~shown] = 0  # the NumPy path multiplies all values
    for splits in (1, 5):
        out = any_schedule.call(attention, q, k, v, mask=mask, num_splits=splits)
        assert_attends(out[0], q[0], k[0, shown], v[0, shown], BF16, causal=False)


def test_a_mask_that_hides_everything_gives_zeros(any_schedule):
    q, k = normal(np.random.default_rng(1), 2, 150, 2, 64), junk((2, 300, 1, 64), BF16)
    v = k if any_schedule.has_kernels else np.zeros_like(k)
    for keys in (300, 0):
        mask = ColumnMask(np.zeros((keys, 1), np.int32))
        assert_empty(*any_schedule.call(attention, q, k[:, :keys], v[:, :keys], mask=mask, return_lse=True))


def test_extreme_entries_are_only_compared(any_schedule):
    rng, big = np.random.default_rng(2), np.iinfo(np.int64)
    q, k, v = normal(rng, 1, 70, 2, 64), *normal(rng, 2, 1, 200, 1, 64)
    ranges = rng.choice([big.min, -(2**31), -1, 30, 2**30, 2**31, 2**32 + 5, big.max], (1, 1, 200, 4))
    out = any_schedule.call(attention, q, k, v, mask=ColumnMask(ranges))
    visible = dense_without_causal(ranges, False, 70)[0].repeat(2, axis=0)
    assert_attends(out[0], q[0], k[0], v[0], BF16, causal=False, mask=visible)


def test_documents_of_128k_tokens_match_separate_calls(gpu):
    rng, lengths = np.random.default_rng(3), [50_000, 1, 127, 30_000, 944, 50_000]
    starts = np.cumsum([0, *lengths])
    q, k, v = (gpu.put(normal(rng, 1, starts[-1], heads, 128)) for heads in (4, 1, 1))
    mask = ColumnMask(starts[1:].repeat(lengths)[:, None], causal=True)
    packing = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts.tolist())
    lse = gpu.get(attention(q, k, v, mask=mask, return_lse=True)[1])
    oracle.assert_lse_close(lse[0], gpu.get(attention(q[0], k[0], v[0], causal=True, return_lse=True, **packing)[1]))
