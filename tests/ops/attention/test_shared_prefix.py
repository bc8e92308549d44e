"""paged_attention with `shared_prefix`, against the oracle, which knows nothing of it."""

import numpy as np
import pytest

from tests.support import faults
from tests.support.arrays import ints
from tests.support.decode_cases import Case, Inputs, by_name, full_bias, sinks, slopes, trees
from tests.support.oracle import BF16, E4M3
from tests.support.picked_kernels import ARCHS, picked
from tests.support.streams import Stream, overwrite

SHARED = 160
LENGTHS = (170, 400, 0, 165, 231, 180, 169, 177, 300, 191)


def forks(name, lengths=LENGTHS, **more):
    return Case(name, lengths, **more)


class ForkedInputs(Inputs):
    """The whole pages among the first SHARED keys of every sequence are those of the first."""

    def __init__(self, case):
        super().__init__(case)
        pages = SHARED // case.block_size
        keys = pages * case.block_size
        for sequence in np.flatnonzero(case.lengths):
            self.table[sequence, :pages] = self.table[0, :pages]
            for name in "kv":
                self.real[name][sequence][:keys] = self.real[name][0][:keys]
        self.keywords["shared_prefix"] = ints([SHARED])


PLAIN = forks("plain")
READ_ONCE = [
    PLAIN,
    forks("two sequences", (200, 161)),
    forks("three tokens", q_len=3, layout="HND", index_dtype=np.int64),
    forks("varlen", q_len=(1, 70, 1, 0, 2, 9, 1, 1, 1, 3)),
    forks("drafts, not causal", q_len=(2, 1) * 5, options={"max_seqlen_q": 2, "causal": False}),
    forks("queries inside the prefix", q_len=(1, 1, 0, 60, 1, 1, 1, 1, 1, 1)),
    forks("queries before the first key", (170, 160), q_len=(1, 165)),
    forks("a prefix that ends inside a page", block_size=53),
    forks("softcap and sinks", q_magnitude=8, arrays={"sinks": sinks(E4M3)}, options={"softcap": 5.0}),
    forks("scales per head", kv_dtype=E4M3, kv_scales="head"),
    forks("scales per token", kv_dtype=E4M3, kv_scales="token", q_scales="token", q_len=2),
    forks("fp8 out", options={"out_dtype": E4M3, "out_scale": 0.004}),
    forks("huge logits", q_magnitude=400),
]
READ_BY_EACH = [
    forks("alibi", arrays={"alibi_slopes": slopes}),
    forks("bias", arrays={"bias": full_bias}),
    forks("tree", (170, 400, 165), q_len=5, arrays={"tree_mask": trees}),
    forks("window", options={"window": (399, 0)}),
    forks("a scale per sequence", q_scales="sequence"),
    forks("batch invariant", options={"batch_invariant": True}),
]


@pytest.fixture
def always_pays(monkeypatch, unprepared):
    monkeypatch.setattr("rtc_attn.ops.attention.shared_prefix.LEAST_SAVED_BYTES", 0)


def reads_once(inputs, arch="sm_90a"):
    return "merge_shared_prefix" in {spec.kernel for spec in picked(arch, inputs.run)}


@by_name(READ_ONCE + READ_BY_EACH)
def test_the_result_is_that_of_separate_sequences(backend, case):
    ForkedInputs(case).run_into_junk_and_check(backend)


@by_name(READ_ONCE + READ_BY_EACH)
def test_the_prefix_is_read_once_where_all_queries_see_it_alike(case):
    assert all(reads_once(ForkedInputs(case), arch) == (case in READ_ONCE) for arch in ARCHS)


def test_only_the_first_row_names_the_pages_that_are_read(device):
    inputs = ForkedInputs(PLAIN)
    inputs.table[1:, : SHARED // 16] = -1
    inputs.run_and_check(device)


@pytest.mark.parametrize("keys", [0, 100, np.int64(SHARED)])
def test_it_may_be_a_number(backend, always_pays, keys):
    ForkedInputs(PLAIN).run_and_check(backend, shared_prefix=keys)


def test_a_short_prefix_is_not_worth_more_launches(unprepared):
    inputs = ForkedInputs(PLAIN)
    inputs.keywords["shared_prefix"] = SHARED
    assert not reads_once(inputs)


def test_a_strided_q_may_be_the_output(backend):
    inputs = ForkedInputs(forks("strided", q_len=2))
    inputs.args[0] = q = backend.put(np.ascontiguousarray(inputs.args[0].swapaxes(0, 1)).swapaxes(0, 1))
    inputs.run_and_check(backend, out=q)


def test_rows_outside_any_sequence_are_empty(backend):
    faults.assert_extra_rows_are_empty(backend, ForkedInputs(forks("varlen", q_len=(1, 2) * 5)), 3)


@pytest.mark.parametrize("keys", [-5, 2**32, 2**62])
def test_the_device_shortens_a_prefix_that_is_out_of_range(device, keys):
    ForkedInputs(PLAIN).run_and_check(device, shared_prefix=np.array(keys, np.int64))


@pytest.mark.parametrize("fault", [name for name in faults.PAGING if "page" not in name])
def test_a_bad_length_spoils_only_its_sequence(device, fault):
    inputs = ForkedInputs(forks("fault", index_dtype=np.int64))
    faults.PAGING[fault](inputs)
    faults.assert_nan_only_in(1, inputs, *inputs.run(device))


def test_a_bad_page_in_the_prefix_spoils_all_who_share_it(device):
    inputs = ForkedInputs(PLAIN)
    inputs.table[:, 3] = 10**6
    out, _ = inputs.run(device)
    assert np.isnan(out).all(axis=(1, 2)).tolist() == [length > 0 for length in LENGTHS]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (-1, ValueError, "shared_prefix is -1"),
        (ints([-1]), ValueError, "shared_prefix is -1"),
        (16.0, TypeError, "shared_prefix is 16.0"),
        (True, TypeError, "shared_prefix is True"),
        (ints([16, 16]), ValueError, r"shared_prefix has the shape \[2\]"),
        (np.ones(1, BF16), TypeError, "shared_prefix has the dtype bf16"),
        (166, ValueError, "shared_prefix is 166, but sequence 3 has only 165 keys"),
    ],
)
def test_a_bad_length_is_named(backend, monkeypatch, keys, error, message):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    with pytest.raises(error, match=message):
        ForkedInputs(PLAIN).run(backend, shared_prefix=keys)


def test_a_page_that_is_not_shared_is_named(backend, monkeypatch):
    inputs = ForkedInputs(PLAIN)
    inputs.table[1, 4] = inputs.table[1, 12]
    faults.assert_named_before_any_write(backend, inputs, monkeypatch)


def test_a_graph_replays_with_another_length(gpu):
    inputs, stream = ForkedInputs(PLAIN), Stream(gpu)
    inputs.table[1:, : SHARED // 16] = -1  # so the results are NaN unless the whole prefix comes from the first row
    args, keys = gpu.put(tuple(inputs.args)), gpu.put(ints([16]))

    (out, lse), replay = stream.capture(lambda: inputs.function(*args, shared_prefix=keys, return_lse=True))
    stream.run(replay)
    assert np.isnan(gpu.get(out)[1]).all()
    overwrite(gpu, keys, ints([SHARED]))
    stream.run(replay)
    inputs.check(gpu.get(out), gpu.get(lse))
