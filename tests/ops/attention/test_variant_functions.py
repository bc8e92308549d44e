"""Variants that are Python functions, against the same functions called on arrays."""

import json
import math
import pickle

import numpy as np
import pytest

from rtc_attn import attention, attention_backward
from rtc_attn.catalog import read_record
from rtc_attn.experimental import Variant
from rtc_attn.jit.record import record
from tests.support import oracle
from tests.support.backends import ON_GPU, backend_fixture, make_backend, needs_module
from tests.support.compiling import assert_fits
from tests.support.decode_cases import Case, Inputs, by_name, slopes, trees
from tests.support.picked_kernels import picked
from tests.support.prefill_cases import UnpagedInputs, long, ragged

TABLE = np.random.default_rng(0).normal(size=(8, 4096)).astype(np.float32)


def score_of(score, batch, head, q_pos, k_pos, table, cap):
    """Every operator but the bitwise ones, which `keep_of` has. Its slope is negative for some scores."""
    distance, positive = k_pos - q_pos, 2 + abs(score)
    rounded = distance // 7 % -3 + distance / 4 // 1.5 % 2.5 + np.rint(distance / 2) % 2 + np.ceil(distance / 8) % 2
    smooth = cap * np.tanh(score / cap) + np.sin(3 * score) * np.cos(score) + np.exp(-positive) + np.exp2(-positive)
    smooth += np.log(positive) - np.log2(positive) + np.log1p(positive) / np.sqrt(positive) + positive**-0.5
    chosen = np.where(k_pos % 2 == batch % 2, np.minimum(score, 0.5), np.clip(score, -0.25, 9)) ** 2
    return smooth + (rounded + chosen) / 4 + table[head, distance] + q_pos * 10**9 * k_pos % 3


def keep_of(batch, head, q_pos, k_pos, step):
    return ((q_pos - k_pos) % step == 0) | ((~k_pos >> 1 & 3 ^ head) << 1 > 5) & ~(k_pos == batch)


def everything(step=3):
    return Variant(score_of, keep_of, table=TABLE, cap=4.0, step=step)


CASES = [
    Case("decode", heads=(4, 2)),
    Case("decode with a tree", lengths=(70, 9), heads=(4, 2), q_len=4, arrays={"tree_mask": trees}),
    long("prefill with ALiBi and a cap", arrays={"alibi_slopes": slopes}, options={"softcap": 3.0}),
    long("padding", padding=(5, 200, 3, 127), options={"causal": False}),
    ragged("mixed"),
]


@by_name(CASES)
def test_functions_have_pythons_meaning(backend, case):
    inputs = Inputs(case)
    inputs.change = lambda b, s, h, p, j: np.where(keep_of(b, h, p, j, 3), score_of(s, b, h, p, j, TABLE, 4.0), -np.inf)
    inputs.run_and_check(backend, variant=everything())


one_emulated = backend_fixture(["reference", "emulated-sm_80", *ON_GPU])


def test_the_backward_pass_follows_the_functions(backend):
    check_gradients(backend, dropout=0.0)


def test_dropout_goes_with_a_negative_slope(one_emulated):
    check_gradients(one_emulated, dropout=0.25)


def check_gradients(backend, dropout):
    torch, rng = needs_module("torch"), np.random.default_rng(1)
    q, k, v, d_out = (
        rng.normal(size=(2, n, h, 64)).astype(oracle.BF16) for n, h in ((70, 4), (150, 2), (150, 2), (70, 4))
    )
    drops = {"dropout": dropout, "seed": 5} if dropout else {}
    out, lse = backend.call(attention, q, k, v, variant=everything(), return_lse=True, **drops)
    got = backend.call(attention_backward, d_out, q, k, v, out, lse, variant=everything(), **drops)

    identity = np.broadcast_to(np.eye(150, 152)[:, None], (2, 150, 2, 152))
    kept = 150 * attention(np.zeros(q.shape), np.zeros(k.shape), identity, **drops)[..., :150].swapaxes(1, 2)
    b, h, p, j = np.ix_(range(2), range(4), range(80, 150), range(150))

    class Modified(torch.autograd.Function):
        """With a numerical derivative."""

        @staticmethod
        def forward(ctx, scores):
            before, at, after = (score_of(scores.numpy() + step, b, h, p, j, TABLE, 4.0) for step in (-1e-7, 0, 1e-7))
            ctx.slope = torch.tensor((after - before) / 2e-7)
            return torch.tensor(np.where(keep_of(b, h, p, j, 3), at, -np.inf))

        @staticmethod
        def backward(ctx, d_logits):
            return d_logits * ctx.slope

    def gradients(dtype):
        leaves = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in (q, k, v)]
        keys, values = (x.repeat_interleave(2, 2) for x in leaves[1:])
        scores = torch.einsum("bihd,bjhd->bhij", leaves[0], keys) / 8
        scores.register_hook(lambda d_scores: d_scores.to(dtype).double())
        probs = (Modified.apply(scores).softmax(-1) * torch.tensor(kept)).to(dtype).double()
        result = torch.einsum("bhij,bjhd->bihd", probs, values)
        return [
            x.to(dtype).double().numpy() for x in torch.autograd.grad(result, leaves, torch.tensor(d_out.astype(float)))
        ]

    for ours, exact, plain in zip(got[:3], gradients(torch.float64), gradients(torch.bfloat16), strict=True):
        oracle.assert_as_good_as_plain(ours, exact, plain)


def test_a_row_that_a_function_hides_with_a_huge_number_has_its_gradient(backend):
    q, v = np.zeros((1, 40, 1, 64), oracle.BF16), np.ones((1, 32, 1, 64), oracle.BF16)
    variant = everything().with_values(table=np.full_like(TABLE, -3e38), step=1)
    out, lse = backend.call(attention, q, v, v, variant=variant, return_lse=True)
    dv = backend.call(attention_backward, q + 1, q, v, v, out, lse, variant=variant)[2]
    np.testing.assert_array_equal(dv.astype(np.float32), 40 / 32)


def test_tiles_that_keep_hides_are_never_read(any_schedule, monkeypatch, unprepared):
    """A probability of 0 would not cancel a NaN."""
    monkeypatch.setattr("rtc_attn.ops.attention.visible_blocks.MIN_BLOCKS", 2)
    rng, lengths = np.random.default_rng(2), {"seq_lens_k": [500, 384]}
    q, k, v = (rng.normal(size=(2, n, 2, 64)).astype(oracle.BF16) for n in (200, 500, 500))
    is_read = np.arange(500) // 128 != np.array([[1, 2], [0, 1]])[..., None]
    is_kept = is_read & (rng.random(is_read.shape) < 0.01)  # so that most tokens of a visible block see nothing in it
    variant = Variant(
        keep=lambda batch, head, q_pos, k_pos, kept: kept[batch, head, k_pos] & (q_pos % 50 == 7), kept=is_kept
    )
    dense = is_kept[:, :, None] & ((np.arange(200) + np.array([[300], [184]])) % 50 == 7)[:, None, :, None]

    def both_passes(backend, q, k, v, **rule):
        out, lse = backend.call(attention, q, k, v, return_lse=True, **lengths, **rule)
        return out, *backend.call(attention_backward, q, q, k, v, out, lse, **lengths, **rule)[:3]

    exact = both_passes(make_backend("reference"), *(x.astype(np.float64) for x in (q, k, v)), mask=dense)
    if hasattr(any_schedule, "gpu"):
        v[~is_read.swapaxes(1, 2)] = np.nan
    for got, wanted in zip(both_passes(any_schedule, q, k, v, variant=variant), exact, strict=True):
        assert np.abs(got.astype(np.float64) - wanted).max() <= 2**-6 * np.abs(wanted).max()  # a few roundings to bf16


WINDOWS = {
    (None, 0): lambda q_pos, k_pos, w: q_pos >= k_pos,
    (19, 0): lambda q_pos, k_pos, w: (q_pos - k_pos < w) & (k_pos <= q_pos),
    (20, 20): lambda q_pos, k_pos, w: abs(k_pos - q_pos) <= w,
    (40, 2): lambda q_pos, k_pos, w: True & (k_pos + 2 * w >= q_pos) & (-q_pos + k_pos < 3) & (q_pos - k_pos < 99),
}


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("case", [Case("decode", q_len=4), ragged("prefill")], ids=lambda case: case.name)
def test_a_window_runs_as_the_keyword_does(case, window, launches, unprepared):
    calls = []
    for rule in ({"variant": Variant(keep=WINDOWS[window], w=20)}, {"window": window}):
        specs = picked("sm_90a", lambda backend, rule=rule: Inputs(case).run(backend, causal=False, **rule))
        batch = launches["paged_decode"].batch
        calls.append((specs, batch.window_left, batch.window_right))
    assert calls[0] == calls[1]


@pytest.mark.parametrize(
    "keep",
    [
        lambda q_pos, k_pos: k_pos < q_pos,
        lambda q_pos, k_pos: (q_pos - k_pos > 5) & (q_pos - k_pos < 30),
        lambda q_pos, k_pos: (q_pos - k_pos < 5) | (k_pos < 3),
        lambda q_pos, k_pos: (q_pos - k_pos <= 9) & (k_pos > 3),
        lambda q_pos, k_pos: (2 * q_pos - 2 * k_pos <= 9) & (q_pos * k_pos < 999),
        lambda q_pos, k_pos: (abs(q_pos - k_pos) > 9) & (q_pos - k_pos < 2**40),
        lambda q_pos, k_pos: (abs(q_pos - k_pos - 4) < 9) & False,
    ],
)
def test_what_is_not_only_a_window_keeps_its_meaning(keep):
    rng = np.random.default_rng(3)
    q, k, v = (rng.normal(size=(1, n, 2, 8)) for n in (40, 60, 60))
    mask = np.broadcast_to(keep(*np.ix_(range(20, 60), range(60))), (40, 60))
    np.testing.assert_allclose(
        attention(q, k, v, variant=Variant(keep=keep)), attention(q, k, v, mask=mask), atol=1e-12
    )


@pytest.mark.parametrize(
    "keep",
    [
        lambda s, b, h, q, k, n: k % n == h,
        lambda b, h, q, k, *, n: k % n == h,
        lambda score, b, head, q_pos, k_pos, unused=1, **others: k_pos % others["n"] == head,
        lambda n, k_pos, head: k_pos % n == head,
        lambda *inputs, n: inputs[4] % n == inputs[2],
    ],
)
def test_inputs_go_by_position_or_by_name(keep):
    q, k, v = np.random.default_rng(4).normal(size=(3, 1, 9, 2, 8))
    mask = (np.arange(9) % 3 == np.arange(2)[:, None])[:, None]
    np.testing.assert_array_equal(attention(q, k, v, variant=Variant(keep=keep, n=3)), attention(q, k, v, mask=mask))


def branches(score, q_pos):
    if q_pos > 3:
        return score
    return 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"(?s)use where\(\).*test_variant_functions.py\", line \d+, in branches\s+if q_pos > 3:"),
        (lambda score: min(score, 3), r"(?s)minimum\(\).*min\(score, 3\)"),
        (lambda score: math.exp(score), r"(?s)math's functions.*math\.exp\(score\)"),
        (lambda head: TABLE[0][head], r"(?s)arrays that are parameters.*TABLE\[0\]\[head\]"),
        (lambda score: np.arctan(score), r"(?s)arctan is not among.*np\.arctan"),
        (lambda score: score.sum(), r"(?s)has no sum.*score\.sum"),
        (lambda score, head: head < 1 & score > 0, r"(?s)bitwise operator got a float.*head < 1 & score"),
        (lambda score, table: table[0, score], "the indices are int, float; the array needs 2 ints"),
        (lambda score, table: score + table[0], "2 axes has 1 indices"),
        (lambda table: sum(table), "can only be indexed"),
        (lambda head: (head > 1) + (head > 2), "two bools are added"),
        (lambda score: None, "score returns no number: a value is a NoneType"),
        (lambda s, q, k: s, r"score takes \(s, q, k\); it needs \(score, batch, head, q_pos, k_pos\)"),
        (lambda s, head, b, q, k: s, "in that order"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, message):
    with pytest.raises(TypeError, match=message):
        Variant(function, table=TABLE)


def test_mistakes_in_keep_and_in_new_values_are_refused():
    with pytest.raises(TypeError, match="keep returns an int; it needs a comparison"):
        Variant(keep=lambda k_pos: k_pos % 2)
    with pytest.raises(TypeError, match=r"keep takes \(b, h, i, j, w\); it needs \(batch, head, q_pos, k_pos\)"):
        Variant(keep=lambda b, h, i, j, w: i - j <= w, window=8)
    with pytest.raises(ValueError, match=r"variant\.table needs 2 axes"):
        everything().with_values(table=TABLE[0])


def test_a_score_in_cpp_has_no_gradient():
    q = np.ones((1, 2, 1, 64), np.float16)
    with pytest.raises(ValueError, match="gradient only with a Python function"):
        attention_backward(q, q, q, q, q, np.zeros((1, 2, 1), np.float32), variant=Variant("2 * score"))


def train(variant):
    def step(backend):
        q, lse = np.zeros((1, 1024, 2, 128), oracle.BF16), np.zeros((1, 1024, 2), np.float32)
        backend.call(attention_backward, q, q, q, q, q, lse, variant=variant)

    return step


def test_a_record_builds_the_functions_and_refuses_damaged_steps(warmed, record_path):
    variant = pickle.loads(pickle.dumps(everything()))
    specs = picked("sm_90a", train(variant), lambda backend: UnpagedInputs(long("x")).run(backend, variant=variant))
    assert {"visible_blocks", "backward_hopper", "prefill_hopper"} <= {spec.kernel for spec in specs}
    for spec in specs:
        record(spec)
    assert specs <= warmed("compile", "--from", record_path)

    line = next(line for line in map(json.loads, record_path.read_text().splitlines()) if "variant" in line)
    for step in (
        ["add", "int", [0, 1], ""],
        ["input", "int", [], "x"],
        ["constant", "int", [], "1;"],
        ["parameter", "int", [], "x"],
        1,
    ):
        record_path.write_text(json.dumps(line | {"variant": line["variant"] | {"keep": [step]}}))
        with pytest.raises(ValueError, match='line 1: "variant"'):
            read_record(record_path)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_functions_build_with_the_real_compilers(target):
    """Every operator in the small kernel, where it is quick to build, and a usual function in the backward pass."""
    every = Variant(
        keep=lambda batch, head, q_pos, k_pos, table: (
            keep_of(batch, head, q_pos, k_pos, 3) & (score_of(q_pos / 9, batch, head, q_pos, k_pos, table, 4.0) > 0)
        ),
        table=TABLE,
    )
    usual = Variant(lambda score, head, k_pos, table: score * table[head, k_pos], table=TABLE)
    for variant, kernel in ((every, "visible_blocks"), (usual, "backward")):
        (spec,) = (spec for spec in picked(target, train(variant)) if spec.kernel.startswith(kernel))
        assert_fits(spec)
