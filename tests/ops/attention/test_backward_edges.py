"""The backward pass at its edges: other libraries' bug reports, extreme values, and bad input."""

from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import attention, attention_backward, dequantize, merge_states
from tests.support.backends import Emulated, Reference
from tests.support.backward_cases import Case, Inputs, assert_gradient_close
from tests.support.oracle import BF16, E4M3, FP16, FP32, assert_same_bits
from tests.support.phantoms import GPUS, Phantom
from tests.support.streams import Stream, overwrite


def gradients(backend, d_out, q, k, v, d_lse=None, **keywords):
    arrays, keywords = [backend.put(x) for x in (q, k, v)], {name: backend.put(x) for name, x in keywords.items()}
    out, lse = attention(*arrays, return_lse=True, **keywords)
    grads = attention_backward(backend.put(d_out), *arrays, out, lse, d_lse=backend.put(d_lse), **keywords)
    return {name: backend.get(x) for name, x in {"out": out, **grads._asdict()}.items() if x is not None}


def ints(*values):
    return np.array(values, np.int32)


# Each has the number of FlashAttention's issue, the inputs and the results. Values lie in channel 0 of one head.
REPORTS = {
    "334: one key": ({"q": [-10], "k": [10], "v": [3]}, {"out": [3], "dq": [0], "dk": [0], "dv": [1]}),
    "443: more queries than keys": (
        {"q": [1, 1, 1], "k": [2], "v": [5], "causal": True, "cu_seqlens_q": ints(0, 3), "cu_seqlens_k": ints(0, 1)},
        {"out": [0, 0, 5], "dq": [0, 0, 0], "dk": [0], "dv": [1]},
    ),
    "2421: keys but no queries": (
        {"q": [1], "k": [1, 2, 3], "v": [4, 5, 6], "cu_seqlens_q": ints(0, 0, 1), "cu_seqlens_k": ints(0, 2, 3)},
        {"dk": [0, 0, 0], "dv": [0, 0, 1]},
    ),
    "2324: rows after the last sequence": (
        {**dict.fromkeys("qkv", (0, 0, np.nan, np.nan)), "cu_seqlens_q": ints(0, 2), "cu_seqlens_k": ints(0, 2)},
        {"dq": [0, 0, 0, 0], "dk": [0, 0, 0, 0], "dv": [1, 1, 0, 0]},
    ),
    "1817: a loss on the LSE": (
        {"q": [1], "k": [1, 3], "v": [1, 2], "d_out": [0], "d_lse": np.ones((1, 1, 1), FP32)},
        {"dq": [2.761594], "dk": [0.119203, 0.880797], "dv": [0, 0]},
    ),
    "1973: sinks": (
        {"q": [0], "k": [1], "v": [2], "sinks": np.zeros(1, FP32)},
        {"out": [1], "d_sinks": [-0.5], "dq": [0.5], "dv": [0.5]},
    ),
    "1973: sinks and the LSE": (
        {"q": [0], "k": [1], "v": [2], "sinks": np.zeros(1, FP32), "d_lse": np.ones((1, 1, 1), FP32)},
        {"d_sinks": [0], "dq": [1]},
    ),
    "2402: softcap": (
        {"q": [1], "k": [0, 2], "v": [0, 1], "softcap": 2.0},
        {"out": [0.821007], "dq": [0.123434], "dk": [-0.146954, 0.061717]},
    ),
}


@pytest.mark.parametrize("report", REPORTS)
def test_report(any_schedule, report):
    given, expected = REPORTS[report]
    dtype = FP16 if report.startswith("334") else BF16

    def in_channel_0(values):
        x = np.zeros((len(values), 1, 64), dtype)
        x[:, 0, 0] = values
        return x if "cu_seqlens_q" in given else x[None]

    arrays = {name: in_channel_0(given.get(name, [1] * len(given["q"]))) for name in ("d_out", "q", "k", "v")}
    results = gradients(any_schedule, **given | arrays, scale=1.0)
    for name, values in expected.items():
        got = results[name] if name == "d_sinks" else results[name][..., 0].ravel()
        np.testing.assert_allclose(got.astype(FP32), values, rtol=2**-6, atol=0)


def test_report_2481_d_out_is_read_only_after_the_kernel_that_writes_it(gpu):
    """That kernel lets its dependents start early, and at first leaves NaN in d_out."""
    inputs, stream = Inputs(Case("late", lengths=((1024, 1024),) * 8, options={"deterministic": True})), Stream(gpu)
    arrays, keywords = inputs.on(gpu)
    results, expected = attention(*arrays, return_lse=True), inputs.run(gpu)
    values, junk, d_out = (gpu.put(x) for x in (inputs.d_out, *[np.full_like(inputs.d_out, np.nan)] * 2))

    def step():
        dequantize(junk, out=d_out)
        dequantize(values, out=d_out)
        return attention_backward(d_out, *arrays, *results, **keywords)

    stream.run(step)
    grads, replay = stream.capture(step)
    stream.run(replay)
    for name in ("dq", "dk", "dv"):
        assert_same_bits(gpu.get(getattr(grads, name)), expected[name])


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"window": (700, 300)}], ids=str)
def test_the_deterministic_mode_gives_the_same_bits_with_more_blocks_than_fit(gpu, dims, rules):
    rng = np.random.default_rng(0)
    shapes = [(2, 5000, heads, size) for heads, size in ((8, dims[1]), (8, dims[0]), (4, dims[0]), (4, dims[1]))]
    d_out, *arrays = (gpu.put(rng.standard_normal(shape, FP32).astype(FP16)) for shape in shapes)
    results = attention(*arrays, return_lse=True, **rules)
    first, *others, unordered = (
        [gpu.get(x) for x in attention_backward(d_out, *arrays, *results, deterministic=is_ordered, **rules)[:3]]
        for is_ordered in (True, True, True, False)
    )
    for other in others:
        for a, b in zip(first, other, strict=True):
            assert_same_bits(a, b)
    np.testing.assert_allclose(unordered[0], first[0], rtol=2**-10, atol=1e-5)


def test_a_graph_is_replayed_with_other_lengths_and_another_seed(gpu):
    before = Case("graph", lengths=((150, 200), (50, 100)), is_packed=True, options={"dropout": 0.2, "seed": 1})
    after = Inputs(replace(before, lengths=((10, 280), (190, 20)), options={"dropout": 0.2, "seed": 2}))
    (arrays, keywords), stream = Inputs(before).on(gpu), Stream(gpu)
    keywords["seed"], d_out = gpu.put(np.array([1])), gpu.put(after.d_out)

    def step():
        out, lse = attention(*arrays, return_lse=True, **keywords)
        return {"out": out, **attention_backward(d_out, *arrays, out, lse, **keywords)._asdict()}

    stream.run(step)
    results, replay = stream.capture(step)
    changes = [
        (keywords[name], np.atleast_1d(after.keywords[name])) for name in ("cu_seqlens_q", "cu_seqlens_k", "seed")
    ]
    for array, values in (*zip(arrays, (after.q, after.k, after.v), strict=True), *changes):
        overwrite(gpu, array, values)
    stream.run(replay)
    after.check({name: x if x is None else gpu.get(x) for name, x in results.items()})


def test_a_row_that_a_bias_hides_with_the_most_negative_float_has_the_gradients_of_its_mean(any_schedule):
    inputs = Inputs(Case("finfo.min", lengths=((70, 150),), bias="bhqk", options={}))
    inputs.keywords["bias"] = bias = np.zeros(inputs.keywords["bias"].shape, FP32)
    bias[:, :, :9], bias[:, :, 9:, 100:] = np.finfo(FP32).min, np.finfo(FP32).min
    inputs.run_and_check(any_schedule)


def test_a_merged_result_gives_the_part_of_some_keys(backend):
    inputs = Inputs(Case("merged", lengths=((70, 200),), options={}))
    q, d_out = backend.put(inputs.q), backend.put(inputs.d_out)
    halves = [[backend.put(x[:, keys].copy()) for x in (inputs.k, inputs.v)] for keys in (slice(77), slice(77, None))]
    merged = merge_states(*zip(*(attention(q, *kv, return_lse=True, out_dtype="fp32") for kv in halves), strict=True))
    dq, dk, dv = zip(*(map(backend.get, attention_backward(d_out, q, *kv, *merged)[:3]) for kv in halves), strict=True)
    whole = {"dq": sum(x.astype(FP32) for x in dq), "dk": np.concatenate(dk, 1), "dv": np.concatenate(dv, 1)}
    for name, got in whole.items():
        assert_gradient_close(got, inputs.expected()[name], inputs.expected(BF16)[name].astype(BF16), name)


def test_a_merged_result_gives_each_part_the_gradient_of_its_own_bias(device):
    """As when a bias per head weighs one set of keys against another."""
    inputs, bias = Inputs(Case("weighed", lengths=((70, 200),), options={})), np.ones((4, 1, 1), FP32)
    q, k, v = inputs.q, inputs.k, inputs.v
    parts = (
        attention(q, k[:, :77], v[:, :77], bias=bias, return_lse=True),
        attention(q, k[:, 77:], v[:, 77:], return_lse=True),
    )
    arrays = inputs.d_out, q, k[:, :77], v[:, :77], *merge_states(*zip(*parts, strict=True))
    got = attention_backward(*map(device.put, arrays), bias=device.put(bias)).d_bias
    expected = attention_backward(*arrays, bias=bias).d_bias
    assert np.linalg.norm(device.get(got) - expected) <= 2**-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_arrays_give_zeros(backend, batch, q_len, k_len):
    q, k = (np.ones((batch, tokens, 2, 64), BF16) for tokens in (q_len, k_len))
    results = gradients(backend, q, q, k, k, sinks=np.zeros(2, FP32), bias=np.zeros((2, 1, k_len), FP32))
    shapes = {"out": q.shape, "dq": q.shape, "dk": k.shape, "dv": k.shape, "d_sinks": (2,), "d_bias": (2, 1, k_len)}
    assert {name: x.shape for name, x in results.items()} == shapes
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("name", ["seq_lens_q", "seq_lens_k", "kv_starts"])
@pytest.mark.parametrize("value", [-1, -(2**31)])
def test_a_bad_length_gives_nan_for_its_sequence_alone(device, name, value):
    inputs = Inputs(Case("bad", padding=(1, 2, 3, 4, 5)))
    good = inputs.run(device)
    inputs.keywords[name][1] = value
    bad = inputs.run(device)
    for grad in ("dq", "dk", "dv"):
        assert np.isnan(bad[grad][1]).all()
        np.testing.assert_allclose(*(np.delete(x[grad], 1, 0).astype(FP32) for x in (bad, good)), 2**-7, 1e-6, False)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_junk_offsets_cause_no_stray_access_and_falling_ones_give_nan(device, name):
    inputs, rng = Inputs(Case("junk", is_packed=True, options={"deterministic": True})), np.random.default_rng(0)
    starts = inputs.keywords[name]
    for junk in (
        *np.sort(rng.integers(-500, 1000, (3, 6))),
        *rng.integers(-(2**31), 2**31, (3, 6)),
        [0, 9, 20, 30, 40, 0],
    ):
        starts[:] = junk
        results = inputs.run(device)
    assert all(np.isnan(results[grad]).all() for grad in ("dq", "dk", "dv"))


def test_scratch_does_not_grow_with_the_product_of_the_lengths():
    def scratch_bytes(tokens):
        q, lse, bias = Phantom(1, tokens, 8, 64), Phantom(1, tokens, 8, dtype=FP32), Phantom(tokens, dtype=FP32)
        GPUS[0].work.clear()
        attention_backward(q, q, q, q, q, lse, bias=bias, deterministic=True)
        return max(work[0] for work in GPUS[0].work if isinstance(work, tuple) and len(work) == 1)

    assert scratch_bytes(2**20) <= 16.1 * scratch_bytes(2**16)


def test_dropout_keeps_its_share_and_no_two_weights_are_related():
    """With equal scores and one-hot values, the output shows each weight."""
    q, v = np.zeros((2, 512, 2, 8), FP32), np.broadcast_to(np.eye(512, dtype=FP32)[:, None], (2, 512, 2, 512))
    kept, other = (attention(q, q, v, dropout=0.25, seed=seed) > 0 for seed in (0, 1))
    assert abs(kept.mean() - 0.75) < 2e-3
    neighbours = [other, *(np.roll(kept, shift, axis) for axis in range(4) for shift in (1, 3)), kept.swapaxes(1, 3)]
    for neighbour in neighbours:
        assert abs(np.corrcoef(kept.ravel(), neighbour.ravel())[0, 1]) < 6e-3
    for axis in (1, 3):  # the counts of rows and of columns scatter as a binomial's do
        assert 0.9 < kept.sum(axis).var() / (512 * 0.25 * 0.75) < 1.1


def test_dropout_of_a_short_query_has_the_pattern_of_the_cpu(device):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 40, 2, 64)).astype(BF16)
    got, expected = (x.call(attention, q[:, :1], k, v, dropout=0.5, seed=-3) for x in (device, Reference()))
    np.testing.assert_allclose(got.astype(FP32), expected.astype(FP32), atol=0.02)


Q, LSE = np.zeros((1, 4, 2, 64), BF16), np.zeros((1, 4, 2), FP32)
GOOD = {"d_out": Q, "q": Q, "k": Q, "v": Q, "out": Q, "lse": LSE}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"d_out": Q[:, :3]}, ValueError, r"d_out has the shape \[1, 3, 2, 64\]; it needs \[1, 4, 2, 64\]"),
        ({"d_out": None}, TypeError, "d_out is None; it needs an array"),
        ({"out": Q.astype(E4M3)}, TypeError, "out has the dtype fp8_e4m3"),
        ({"lse": LSE.swapaxes(1, 2)}, ValueError, r"lse has the shape \[1, 2, 4\]; it needs \[1, 4, 2\]"),
        ({"d_lse": LSE.astype(BF16)}, TypeError, "d_lse has the dtype bf16; it needs fp32"),
        ({"q": Q.astype(E4M3)}, TypeError, "q has the dtype fp8_e4m3; it needs fp16"),
        ({"k": Q.astype(FP16)}, TypeError, "k has the dtype fp16; it needs bf16"),
        ({"k_scale": 2.0}, ValueError, "k_scale was given; attention has no gradient with it"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"cu_seqlens_q": ints(0, 4)}, ValueError, "packed arrays need both"),
        ({"dropout": 0.1}, ValueError, "dropout was given without seed"),
        ({"dropout": 1.0, "seed": 0}, ValueError, "dropout is 1.0; it needs to be at least 0 and below 1"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "it needs to fit 64 bits"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed is 0.5"),
        ({"dropout": 0.1, "seed": ints(1, 2)}, ValueError, r"seed has the shape \[2\]; it needs one value"),
        ({"deterministic": "yes"}, TypeError, "deterministic is 'yes'; it needs True or False"),
    ],
)
def test_bad_input_is_refused_before_any_launch(changes, error, message):
    emulated = Emulated("sm_90a")
    launched = len(emulated.gpu.launched)
    for backend in (Reference(), emulated):
        with pytest.raises(error, match=message):
            backend.call(attention_backward, **GOOD | changes)
    assert len(emulated.gpu.launched) == launched


def test_the_forward_pass_needs_a_seed_for_arrays_that_are_no_tensors():
    with pytest.raises(ValueError, match="dropout was given without seed"):
        attention(Q, Q, Q, dropout=0.1)
