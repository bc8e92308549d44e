"""experimental.Variant in the prefill and decode kernels, against the same rule in NumPy."""

import json
import pickle

import numpy as np
import pytest

from rtc_attn import ColumnMask, CompileError, attention
from rtc_attn.catalog import read_record
from rtc_attn.experimental import Variant
from rtc_attn.jit import build
from rtc_attn.jit.build import warm_command
from rtc_attn.jit.record import record
from rtc_attn.ops.attention.variant.api import add_variant
from tests.support.compiling import ONE_OF_A_KIND, assert_fits, compiled
from tests.support.decode_cases import Case, Inputs, by_name, full_bias, slopes, trees
from tests.support.oracle import BF16
from tests.support.picked_kernels import picked
from tests.support.prefill_cases import UnpagedInputs, long, ragged
from tests.support.programs import specs_of

SOFTCAP = Variant(score="cap * tanh(score / cap)", cap=30.0)
# Every kind of parameter and every function, in one text, since each text costs the emulator its builds.
EVERYTHING = {
    "score": """cap * tanh(score / cap) + relative[head][abs(q_pos - k_pos)] * gain  // a comment
        + sigmoid(score) + exp(-abs(score)) + log(2 + abs(score)) + log2(2 + exp2(min(score, 0))) + sqrt(batch)
        + (k_pos < 4 ? cap : 0) + max(cap, 0) - 1 / cap * head""",
    "keep": """(group[batch][q_pos] == group[batch][k_pos] || k_pos < clamp(first, 0, 9))
        && (all || open[unsigned(k_pos)])""",
}


def with_everything(inputs, backend, cap=4.5, first=3, everyone=False):
    rng, case = np.random.default_rng(5), inputs.case
    relative, gain = rng.normal(size=(case.heads[0], 40)).astype(BF16), np.array(0.5, np.float32)
    group, is_open = rng.integers(0, 2, (len(case.lengths), 250)), rng.random(100) < 0.8

    def change(b, s, h, p, j):
        new = cap * np.tanh(s / cap) + relative[h, np.minimum(abs(p - j), 39)].astype(float) * gain
        new += 1 / (1 + np.exp(-s)) + np.exp(-abs(s)) + np.log(2 + abs(s)) + np.log2(2 + 2 ** np.minimum(s, 0)) + b**0.5
        new += (j < 4) * cap + cap - h / cap
        is_kept = (group[b, p.clip(0, 249)] == group[b, j.clip(0, 249)]) | (j < first)
        return np.where(is_kept & (everyone | is_open[j.clip(0, 99)]), new, -np.inf)

    inputs.change = change
    arrays = {"relative": backend.put(relative), "gain": gain, "group": backend.put(group), "open": is_open}
    return Variant(**EVERYTHING, cap=cap, first=first, all=everyone, **arrays)


CASES = [
    Case("decode", heads=(4, 2)),
    Case("decode with a tree", lengths=(70, 9), heads=(4, 2), q_len=4, arrays={"tree_mask": trees}),
    Case("decode with a bias", heads=(4, 2), arrays={"bias": full_bias}, options={"softcap": 3.0}),
    long("prefill"),
    long("prefill with ALiBi and a cap", arrays={"alibi_slopes": slopes}, options={"softcap": 3.0}),
    long("padding and a negative scale", padding=(5, 200, 3, 127), options={"scale": -0.2, "causal": False}),
    ragged("mixed"),
]


@by_name(CASES)
def test_a_variant_changes_and_hides_scores(device, case):
    inputs = Inputs(case)
    inputs.run_and_check(device, variant=with_everything(inputs, device))


# A divisor in brackets gets the compiler's own division. 41 * (1 / 41) < 1 in fp32, and so for 47 and 55.
DIVIDING = """int(q_pos / w) == int(k_pos / (w)) && int(k_pos / 47.0f) == k_pos / 47
    && int(float(k_pos) / n) == k_pos / n
    && score / w == score / (w) && score / 3 == score / (3) && score / 0.7 == score / (0.7)
    && (score - inf) / w == -inf && -w / zero == -inf && score / huge == 0 && 1 / (-zero / w) == -inf
    && first[score * zero * inf] && !first[huge] && !first[1e300]"""


@pytest.mark.parametrize("q_len", [1, 70])
def test_division_is_correctly_rounded_and_any_float_is_an_index(device, q_len):
    inputs = Inputs(long("blocks", lengths=(42, 83, 111, 165), q_len=q_len))
    inputs.change = lambda b, s, h, p, j: np.where(p // 41 == j // 41, s, -np.inf)
    variant = Variant(keep=DIVIDING, w=41.0, n=55, zero=0.0, huge=np.inf, first=[True, False])
    inputs.run_and_check(device, variant=variant)


def test_a_variant_goes_with_a_column_mask_and_a_bias(gpu):
    inputs = UnpagedInputs(long("masked", dims=(128, 128), arrays={"bias": full_bias}))
    ends = np.arange(inputs.args[1].shape[1]) % 90
    results = inputs.run(gpu, variant=with_everything(inputs, gpu), mask=ColumnMask(ends[:, None]))
    inputs.keywords["mask"] = np.arange(70)[:, None] < ends
    inputs.check(*results)


@pytest.mark.parametrize("q_len", [1, 300])
def test_softcap_as_a_variant_is_as_exact_as_the_keyword(gpu, q_len):
    inputs = UnpagedInputs(long("capped", q_len=q_len, dims=(128, 128), q_magnitude=8))
    results = inputs.run(gpu, variant=SOFTCAP)
    inputs.keywords["softcap"] = 30.0
    inputs.check(*results)


def test_new_values_need_no_new_kernel(device, monkeypatch):
    inputs = Inputs(long("values"))
    inputs.run(device, variant=with_everything(inputs, device))
    variant = with_everything(inputs, device).with_values(cap=2, first=7, all=True)
    with_everything(inputs, device, cap=2.0, first=7, everyone=True)
    monkeypatch.setattr(build, "build", None)
    inputs.run_and_check(device, variant=variant)
    assert picked("sm_80", run_with(SOFTCAP)) == picked("sm_80", run_with(SOFTCAP.with_values(cap=2)))


def test_the_two_zeros_give_calls_of_their_own():
    options = [{}, {}]
    for given, zero in zip(options, (0.0, -0.0), strict=True):
        add_variant(SOFTCAP.with_values(cap=zero), {}, given)
    assert options[0] != options[1]


def run_with(variant, case=CASES[0]):
    return lambda backend: Inputs(case).run(backend, variant=variant)


@pytest.mark.parametrize("target", ONE_OF_A_KIND)
def test_variants_build_with_the_real_compilers(target):
    every = Variant(**EVERYTHING, cap=1.0, first=1, all=True, relative=[[1.0]], gain=1.0, group=[[1]], open=[True])
    assert_fits(specs_of(every, target)[0])
    assert assert_fits(specs_of(SOFTCAP, target)[-2]).spilled == 0


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"score": "cap * tanh(score / capp)"}, r"(?s)Variant\.score[(:]1\D.*capp.*cap \* tanh\(score / capp\)"),
        ({"keep": "q_pos >= k_pos &&\n  head < < 2"}, r"(?s)Variant\.keep[(:]2\D.*head < < 2"),
    ],
)
def test_a_typo_gives_the_compilers_message_against_the_users_text(target, texts, message):
    with pytest.raises(CompileError, match=message):
        compiled(specs_of(Variant(**texts, cap=1.0), target)[0])


def test_a_typo_shows_at_the_call(gpu):
    with pytest.raises(CompileError, match=r"(?s)Variant\.score.*scroe"):
        run_with(Variant("2 * scroe"))(gpu)


def test_a_record_builds_the_variant(warmed, record_path):
    variant = Variant("score * gain[head]", "k_pos % n", n=2, gain=np.ones(8, BF16))
    specs = picked("sm_90a", run_with(variant), run_with(variant, long("prompt")))
    for spec in specs:
        record(spec)
        assert ("--from" in warm_command(spec)) == bool(spec.shape and spec.shape.variant)
    assert specs <= warmed("compile", "--from", record_path)

    line = next(line for line in map(json.loads, record_path.read_text().splitlines()) if "variant" in line)
    assert line["variant"] == {
        "score": "score * gain[head]",
        "keep": "k_pos % n",
        "scalars": {"n": "int"},
        "arrays": {"gain": ["bf16", 1]},
    }
    for damaged in (None, {}, line["variant"] | {"scalars": {"n": "char"}}, line["variant"] | {"arrays": {"x": 1}}):
        record_path.write_text(json.dumps(line | {"variant": damaged}))
        with pytest.raises(ValueError, match='line 1: "variant"'):
            read_record(record_path)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Variant(), TypeError, "needs an expression"),
        (lambda: Variant(2.0), TypeError, "score is a float"),
        (lambda: Variant(keep=" "), ValueError, "keep is ' '"),
        (lambda: Variant('#include "x"\nscore'), ValueError, "no preprocessor line"),
        (lambda: Variant("score", head=1), ValueError, "named 'head'"),
        (lambda: Variant("score", _x=1), ValueError, "named '_x'"),
        (lambda: Variant("score", long=1), ValueError, "named 'long', which is a C.. keyword"),
        (lambda: Variant("score", n=2**31), ValueError, "variant.n is 2147483648"),
        (lambda: Variant("score", x=float("nan")), ValueError, "variant.x is nan"),
        (lambda: Variant("score", x="1"), TypeError, "variant.x is a str"),
        (lambda: Variant("score", x=np.zeros(3, np.int8)), TypeError, "variant.x has the dtype int8"),
        (lambda: Variant("score", x=np.zeros((2, 0))), ValueError, r"variant.x has the shape \[2, 0\]"),
        (lambda: Variant("score", x=np.zeros((1,) * 5)), ValueError, "variant.x has 5 axes"),
        (lambda: Variant("score", **{f"x{n}": 1 for n in range(17)}), ValueError, "17 numbers; the limit is 16"),
        (lambda: SOFTCAP.with_values(capp=1), TypeError, "no parameter capp; it has cap"),
        (lambda: attention(*np.ones((3, 1, 1, 1, 8)), variant="score"), TypeError, "variant is a str"),
        (lambda: attention(*np.ones((3, 1, 1, 1, 8)), variant=SOFTCAP), ValueError, "runs only on a GPU"),
    ],
)
def test_a_bad_variant_is_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_variant_shows_its_text_and_pickles():
    variant = pickle.loads(pickle.dumps(Variant(keep="doc[k_pos] < n", n=2, doc=[1, 2])))
    assert repr(variant) == "Variant(keep='doc[k_pos] < n', doc=<int64 [2]>, n=2)"
