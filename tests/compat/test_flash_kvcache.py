from dataclasses import replace

import numpy as np
import pytest

from rtc_attn.compat.flash_attn import flash_attn_with_kvcache
from tests.support.arrays import junk
from tests.support.backends import Emulated, Reference, Torch
from tests.support.flash_cases import CAPACITY, HEAD_DIM, HEADS, KV_HEADS, PAGE, Step, StepInputs
from tests.support.oracle import BF16, E4M3, FP16, assert_same_bits
from tests.support.plain_rope import tables
from tests.support.streams import Stream, overwrite

CAUSAL = {"causal": True}
PACKED = {"q_len": (20, 1, 0), "new": (18, 0, 2)}

STEPS = [
    Step("lengths alone"),
    Step("a full cache", lengths=None),
    Step("full pages", lengths=None, paged=True, rows=(4, 0, 2)),
    Step("a prefill over full pages", q_len=20, lengths=None, paged=True),
    Step("one length", lengths=37, padding=(0, 37, 5)),
    Step("one length, pages and an append", lengths=47, new=2, paged=True, rotary=64, queries_advance=False),
    Step("an append that fills a row", lengths=(95, 0, 15), new=1, options={"scheduler_metadata": np.zeros(7)}),
    Step("an append of nothing", new=0, rotary=16),
    Step("more keys than queries", new=19, paged=True, options={"window_size": (4, 0), "num_splits": 2}),
    Step("rows and padding", new=1, rows=(3, 0, 4), padding=(9, 0, 31), rotary=32),
    Step("rows of a table", new=1, paged=True, rows=(3, 0, 4), padding=(33, 1, 7), rotary=32),
    Step("a prefill", q_len=20, new=20, rotary=48, options=CAUSAL | {"rotary_interleaved": False}),
    Step("rotary_seqlens", q_len=20, new=3, paged=True, rotary=16, rotary_starts=(2, 76, 40), options=CAUSAL),
    Step("packed", **PACKED, rows=(1, 4, 2), padding=(3, 0, 0), rotary=64, options=CAUSAL),
    Step("packed, with pages", **PACKED, lengths=30, paged=True, rotary=32, options=CAUSAL),
    Step("packed keys alone", new=(1, 17, 0), rotary=32),
    Step("packed queries alone", q_len=(20, 1, 0), options=CAUSAL | {"cu_seqlens_k_new": np.arange(4)}),
    Step("fp8", q_len=20, new=20, rows=(2, 1, 0), rotary=32, dtype=E4M3, options=CAUSAL),
    Step("qv", new=1, paged=True, rotary=64, v_dim=256, has_qv=True),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
def test_steps(backend, step):
    inputs = StepInputs(step)
    inputs.check(*inputs.run(backend))


@pytest.mark.parametrize("q_len", [20, (3, 20, 0)], ids=["batched", "packed"])
@pytest.mark.parametrize(
    ("options", "queries_advance"),
    [
        ({}, False),
        ({"window_size": (CAPACITY - 1, 19)}, False),
        ({"window_size": (CAPACITY - 2, 19)}, True),
        ({"window_size": (-1, 18)}, True),
        ({"attention_chunk": 1000}, True),
    ],
    ids=str,
)
def test_queries_share_a_position_unless_keys_may_be_hidden(backend, q_len, options, queries_advance):
    inputs = StepInputs(Step("rule", q_len=q_len, new=2, rotary=64, options=options, queries_advance=queries_advance))
    inputs.check(*inputs.run(backend))


def test_cpu_tensors_and_lists():
    inputs = StepInputs(Step("lists", **PACKED, paged=True, rows=(2, 0, 1), rotary=32, dtype=FP16, options=CAUSAL))
    lists = {name: x.tolist() for name, x in inputs.given.items() if getattr(x, "dtype", None) == np.int32}
    inputs.check(*inputs.run(Torch("cpu"), **lists))


def test_out_alone_is_returned_by_default():
    inputs = StepInputs(Step("default"))
    assert_same_bits(flash_attn_with_kvcache(**inputs.given), inputs.run(Reference())[0])


def test_an_empty_cache_gives_an_lse_of_plus_infinity(backend):
    caches = {name: junk((3, 0, KV_HEADS, HEAD_DIM), BF16) for name in ("k_cache", "v_cache")}
    out, lse, *_ = StepInputs(Step("empty", lengths=0)).run(backend, **caches)
    assert (out == 0).all()
    assert (lse == np.inf).all()


def test_an_integer_length_stays_out_of_the_signature(backend, preparations):
    counts = []
    for length in (33, 64, 50):
        inputs = StepInputs(Step("growing", lengths=length, new=1, rotary=32))
        inputs.check(*inputs.run(backend))
        counts.append(len(preparations))
    assert len(set(counts)) == 1


def test_the_append_and_both_rotations_take_one_launch_and_nothing_is_read_back(monkeypatch):
    backend = Emulated("gfx942")
    monkeypatch.setattr(backend.gpu, "download", None)

    def kernels(step):
        return [spec.kernel for spec in backend.specs_launched(StepInputs(step).run, backend)]

    assert kernels(Step("append", new=1, rotary=32)) == ["extend_cache", *kernels(Step("no append"))]


def with_second(values, value):
    changed = values.astype(np.int64)
    changed[1] = value
    return changed


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cache_seqlens", CAPACITY - 1, "a length of 95 and 2 new keys; its row of (k_cache|page_table)"),
        ("cache_seqlens", -1, "a length of -1"),
        ("cache_seqlens", 2**63 - 1, "a length of 9223372036854775807"),
        ("cache_batch_idx", 5, "a cache row of 5"),
        ("cache_batch_idx", -1, "a cache row of -1"),
    ],
)
def test_a_faulty_sequence_writes_nothing(backend, paged, name, value, message, monkeypatch):
    inputs = StepInputs(Step("faulty", new=2, paged=paged, rows=(3, 0, 1), rotary=32, queries_advance=False))
    assert_only_the_second_fails(backend, inputs, {name: with_second(inputs.given[name], value)}, message, monkeypatch)


@pytest.mark.parametrize("page", [-1, 3 * CAPACITY // PAGE, 2**32])
def test_a_new_key_on_a_page_out_of_range_is_not_written(backend, page, monkeypatch):
    inputs = StepInputs(Step("bad page", new=2, paged=True))
    changes = {"page_table": with_second(inputs.given["page_table"], page)}
    assert_only_the_second_fails(backend, inputs, changes, rf"page_table\[1, 0\] = {page}", monkeypatch)


def assert_only_the_second_fails(backend, inputs, changes, message, monkeypatch):
    if backend.has_kernels:
        out, lse, *caches = inputs.run(backend, **changes)
        assert np.isnan(out[1]).all()
        assert np.isnan(lse[1]).all()
        inputs.check(out, lse, *caches, sequences=(0, 2))
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    assert_refused(backend, inputs.given | changes, ValueError, f"sequence 1 has .*{message}")


def assert_refused(backend, given, error, message):
    """And before anything is written."""
    arrays = {name: backend.put(x) for name, x in given.items()}
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**arrays)
    for name in ("k_cache", "v_cache"):
        assert_same_bits(backend.get(arrays[name]), given[name])


def test_a_rotary_position_outside_the_tables(backend, monkeypatch):
    inputs = StepInputs(Step("far", new=1, rotary=32, rotary_starts=(0, CAPACITY, 5)))
    if backend.has_kernels:
        out = inputs.run(backend)[0]
        assert np.isnan(out[1]).all()
        assert np.isfinite(out[::2]).all()
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    assert_refused(backend, inputs.given, ValueError, "sequence 1 has the position 96; .* rows of rotary_cos")


def test_malformed_cu_seqlens_k_new(backend, monkeypatch):
    inputs = StepInputs(Step("malformed", new=(1, 17, 0)))
    if backend.has_kernels:
        clamped = inputs.run(backend, cu_seqlens_k_new=np.array([-5, 1, 18, 18]))
        inputs.check(*clamped)
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    assert_refused(backend, inputs.given | {"cu_seqlens_k_new": [-5, 1, 18, 18]}, ValueError, "cu_seqlens_k_new needs")


def rotary(positions, width):
    return dict(zip(("rotary_cos", "rotary_sin"), tables(positions, width), strict=True))


def new_keys(*shape):
    return dict.fromkeys("kv", junk((*shape, KV_HEADS, HEAD_DIM), BF16))


PAGES = {"page_table": np.zeros((3, 1), np.int32)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": junk((3, HEADS, HEAD_DIM), BF16)} | PAGES, ValueError, r"q has the shape .* \[B, Sq, Hq, D\]"),
        ({"q": junk((2, 1, HEADS, HEAD_DIM), BF16)}, ValueError, "cache_seqlens has the shape"),
        ({"v_cache": junk((3, CAPACITY, KV_HEADS, HEAD_DIM), FP16)}, TypeError, "v_cache has the dtype fp16"),
        ({"v": None}, TypeError, "v is None"),
        ({"k": junk((3, 2, KV_HEADS, HEAD_DIM), FP16)}, TypeError, "k has the dtype fp16"),
        ({"k": junk((3, 2, 1, HEAD_DIM), BF16)}, ValueError, "k has the shape .* to match k_cache"),
        ({"v": junk((3, 1, KV_HEADS, HEAD_DIM), BF16)}, ValueError, "v has the shape .* to match k and v_cache"),
        (new_keys(2, 1), ValueError, "k has 2 sequences; it needs the 3 of q"),
        (new_keys(3, CAPACITY + 1), ValueError, "k has 97 new keys; a row of k_cache holds only 96"),
        (new_keys(4) | {"cu_seqlens_k_new": [0, 4]}, ValueError, "cu_seqlens_k_new has 1 sequences"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"cache_seqlens": 95}, ValueError, "cache_seqlens is 95, with 2 new keys"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens is -1"),
        ({"cache_seqlens": 3.0}, TypeError, "cache_seqlens is 3.0"),
        ({"cache_batch_idx": [0, 1]}, ValueError, "cache_batch_idx has the shape"),
        ({"cache_leftpad": np.zeros(3)}, TypeError, "cache_leftpad has the dtype fp64"),
        ({"page_table": np.zeros((2, 1), np.int32)}, ValueError, "page_table .* to match cache_seqlens"),
        ({"page_table": np.zeros((2, 1), np.int32), "cache_seqlens": 0}, ValueError, "page_table .* to match q"),
        ({"cu_seqlens_q": [0, 1, 2, 3]}, ValueError, "max_seqlen_q is None"),
        (rotary(96, 32) | {"k": None, "v": None}, ValueError, "rotary_cos was given without k and v"),
        (rotary(96, 32) | {"rotary_sin": None}, TypeError, "rotary_sin is None"),
        (rotary(96, 24), ValueError, "rotary_cos rotates 24 channels"),
        (rotary(96, 80), ValueError, "rotary_cos has the shape .* head size of q, 64"),
        (rotary(95, 32) | PAGES, ValueError, "rotary_cos has 95 positions; it needs the 96"),
        (rotary(40, 32) | {"cache_seqlens": 39}, ValueError, "rotary_cos has 40 positions; .* it needs 41"),
        (rotary(96, 32) | {"rotary_seqlens": [0]}, ValueError, "rotary_seqlens has the shape"),
        ({"rotary_interleaved": None}, TypeError, "rotary_interleaved is None"),
        ({"softcap": float("nan")}, ValueError, "softcap is nan"),
    ],
)
def test_errors_use_upstreams_names_and_come_before_any_write(changes, error, message):
    assert_refused(Reference(), StepInputs(Step("errors", new=2)).given | changes, error, message)


def test_a_read_only_cache_is_refused_only_for_an_append():
    given = StepInputs(Step("read-only", new=1)).given
    given["v_cache"].flags.writeable = False
    flash_attn_with_kvcache(**given | {"k": None, "v": None})
    with pytest.raises(ValueError, match="v_cache is read-only"):
        flash_attn_with_kvcache(**given)


@pytest.mark.parametrize("paged", [False, True])
def test_a_cache_is_never_copied(device, paged):
    given = StepInputs(Step("misaligned", new=1, paged=paged)).given
    shifted = junk((*given["v_cache"].shape[:-1], HEAD_DIM + 8), BF16)[..., 1 : HEAD_DIM + 1]
    assert_refused(device, given | {"v_cache": shifted}, ValueError, "v_cache starts 2 bytes past")


@pytest.mark.parametrize("paged", [False, True])
def test_a_graph_replays_with_other_lengths(gpu, paged):
    step = Step("captured", new=1, paged=paged, rows=(4, 0, 2), rotary=32)
    given, stream = {name: gpu.put(x) for name, x in StepInputs(step).given.items()}, Stream(gpu)
    (out, lse, _, _), replay = stream.capture(lambda: flash_attn_with_kvcache(**given, return_softmax_lse=True))
    for lengths, rows in (((0, 95, 16), (0, 1, 2)), ((63, 15, 1), (3, 4, 1))):
        inputs = StepInputs(replace(step, name=f"replayed {lengths}", lengths=lengths, rows=rows))
        for name, values in inputs.given.items():
            if isinstance(values, np.ndarray):
                overwrite(gpu, given[name], values)
        stream.run(replay)
        inputs.check(*map(gpu.get, (out, lse, given["k_cache"], given["v_cache"])))
