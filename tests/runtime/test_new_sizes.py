"""A call with a new token count replays an earlier call's planning, and must launch what planning it afresh would."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import rtc_attn
from rtc_attn.compat import flash_attn
from rtc_attn.core.symbolic import Replays, trace_of, untraced
from rtc_attn.runtime.executable import Executable
from rtc_attn.runtime.operation import Operation
from tests.support import emulator
from tests.support.arrays import noise
from tests.support.internals import trace_every_call
from tests.support.oracle import BF16
from tests.support.phantoms import GPUS, Phantom, ints
from tests.support.random_families import QUICK, failure_of


def cache():
    return Phantom(500, 16, 8, 128)


def batch(sequences):
    return {"block_table": ints(sequences, 2048), "seq_lens": ints(sequences), "cu_seqlens_q": ints(sequences + 1)}


def mixed_step(tokens, sequences):
    q, out = Phantom(tokens, 32, 128), Phantom(tokens, 32, 128)
    rtc_attn.paged_attention(q, cache(), cache(), **batch(sequences), out=out, max_seqlen_q=512, max_seqlen_k=8192)


def shared_prefix(tokens, sequences):
    q, hints = Phantom(tokens, 32, 128), {"max_seqlen_q": 512, "max_seqlen_k": 8192}
    rtc_attn.paged_attention(q, cache(), cache(), **batch(sequences), shared_prefix=ints(1), **hints)


def drafts(tokens, sequences):
    rtc_attn.paged_attention(Phantom(tokens, 32, 128), cache(), cache(), **batch(sequences), max_seqlen_q=4)


def decode(tokens, sequences):
    rtc_attn.paged_attention(Phantom(sequences, 32, 128), cache(), cache(), ints(sequences, 256), ints(sequences))


def encoder(tokens, sequences):
    arrays = *(Phantom(tokens, 12, 64) for _ in "qkv"), ints(sequences + 1), ints(sequences + 1)
    flash_attn.flash_attn_varlen_func(*arrays, 512, 512)


def concatenated_cache(tokens, sequences):
    """Heads first, with one bool per key, as in transformers."""
    k, v = (Phantom(sequences, tokens, 8, 128) for _ in "kv")
    k.strides = v.strides = (k.strides[0], 256, tokens * 256, 2)
    mask = Phantom(sequences, 1, 1, tokens, dtype=bool)
    rtc_attn.attention(Phantom(sequences, 1, 32, 128), k, v, mask=mask, kv_starts=ints(sequences))


def mla(tokens, sequences):
    rtc_attn.mla_attention(Phantom(tokens, 16, 576), Phantom(500, 64, 576), **batch(sequences), scale=0.1)


def sparse(tokens, sequences):
    q, weights = Phantom(tokens, 32, 128), Phantom(tokens, 32, dtype=np.float32)
    rtc_attn.select_keys(q, Phantom(500, 16, 128), weights, **batch(sequences), topk=2048)
    rtc_attn.sparse_attention(q, cache(), cache(), indices=ints(tokens, 2048), **batch(sequences))


def sparse_over_a_concatenated_cache(tokens, sequences):
    k, v = (Phantom(sequences, tokens, 8, 128) for _ in "kv")
    pages = ints(sequences, 1), ints(sequences)
    rtc_attn.sparse_attention(Phantom(sequences, 1, 32, 128), k, v, *pages, ints(sequences, 1, 512), num_splits=2)


def append(tokens, sequences):
    rtc_attn.append_kv(Phantom(tokens, 8, 128), Phantom(tokens, 8, 128), cache(), cache(), ints(tokens))


def plan(tokens, sequences):
    rtc_attn.plan_decode(ints(sequences), num_q_heads=32, num_kv_heads=8, head_dim=128, kv_dtype="bf16")


def launches_of(executable):
    return list(executable.specs), [step[1:] for step in executable.steps]


@pytest.mark.parametrize("device", range(len(GPUS)), ids=[gpu.chip.target.name for gpu in GPUS])
@pytest.mark.parametrize(
    "call",
    [
        mixed_step,
        shared_prefix,
        drafts,
        decode,
        encoder,
        concatenated_cache,
        mla,
        sparse,
        sparse_over_a_concatenated_cache,
        append,
        plan,
    ],
)
def test_few_plans_serve_all_sizes_and_launch_what_a_fresh_one_would(call, device, monkeypatch, preparations):
    gpu, rng, run = GPUS[device], np.random.default_rng(0), Operation.__call__
    monkeypatch.setattr(Phantom, "device", device)
    monkeypatch.setattr(Executable, "run", lambda executable, *_: gpu.work.append(launches_of(executable)))
    sizes = [(int(2 ** rng.uniform(0, 13)) + n - 1, n) for n in (int(2 ** rng.uniform(0, 8.5)) for _ in range(400))]

    def work():
        gpu.work.clear()
        for tokens, sequences in sizes:
            call(tokens, sequences)
        return list(gpu.work)

    replayed = work()
    assert len(preparations) < 60
    monkeypatch.setattr(Operation, "__call__", lambda operation, *arguments: run(replace(operation), *arguments))
    assert replayed == work()


@pytest.mark.parametrize("name", QUICK)
def test_random_calls_are_right_with_symbolic_sizes(name, hopper, monkeypatch):
    trace_every_call(monkeypatch)
    assert [failure for seed in range(3) if (failure := failure_of(hopper, name, seed))] == []


def test_growing_calls_are_right_and_checked(device, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    caches = [device.put(np.zeros((4, 16, 2, 64), BF16)) for _ in "kv"]
    for tokens in (3, 5, 4, 2, 9, 64, 1, 20):
        rows = noise(tokens, tokens, 2, 64)
        rtc_attn.append_kv(device.put(rows), device.put(rows), *caches, device.put(np.arange(tokens)))
        assert np.array_equal(device.get(caches[1]).reshape(64, 2, 64)[:tokens], rows)
    rows = device.put(noise(0, 21, 2, 64))
    with pytest.raises(ValueError, match="64"):
        rtc_attn.append_kv(rows, rows, *caches, device.put(np.arange(21) + 44))
    with pytest.raises(ValueError, match=r"slots has the shape \[22\]; it needs \[21\]"):
        rtc_attn.append_kv(rows, rows, *caches, device.put(np.arange(22)))


def test_a_refused_call_gets_its_own_error_and_spoils_no_later_one():
    def attend(sequences, mask_sequences):
        arrays = (Phantom(sequences, 128, 2, 64) for _ in "qkv")
        rtc_attn.attention(*arrays, mask=rtc_attn.ColumnMask(ints(mask_sequences, 1, 128, 1), causal=True))

    for sequences in range(2, 12):
        attend(sequences, sequences)
        with pytest.raises(ValueError, match=f"has {sequences + 1} sequences"):
            attend(sequences, sequences + 1)


def test_an_overlap_that_only_a_larger_size_has_is_refused():
    """The rows of `out` lie between those of q, until the ninth meets one."""
    memory = emulator.guarded_bytes(64 * 1024).view(BF16)

    def rotate(tokens):
        rows = [np.lib.stride_tricks.as_strided(memory[at:], (tokens, 1, 8), (step, 16, 2)) for at, step in steps]
        x, out = (emulator.DeviceArray(array, 0) for array in rows)
        angles = emulator.DeviceArray(np.ones((64, 4), np.float32), 0)
        rtc_attn.apply_rope(x, angles, angles, positions=[0] * tokens, out=out)

    steps = (0, 256), (64, 240)
    for tokens in range(2, 9):
        rotate(tokens)
    with pytest.raises(ValueError, match="out overlaps x"):
        rotate(9)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: [a + 1, 2 - b, -a * b, a // b, 7 % b, a / 4, (-2) ** b],
        lambda a, b: (max(a, b, 3), [a] if a % 2 else ()),
        lambda a, b: [sum(range(a)), float(b), int(b)],
        lambda a, b: [untraced(sorted)([a, b, 3])],
    ],
)
def test_a_replay_returns_what_the_function_would(function):
    replays = Replays()
    for sizes in itertools.product(range(1, 12), repeat=2):
        assert replays(lambda sizes: function(*sizes), sizes) == function(*sizes)


def test_a_symbol_that_outlives_its_trace_cannot_be_used():
    kept = trace_of(lambda sizes: {"size": sizes[0]}, (2,), [0])(2)
    with pytest.raises(RuntimeError, match="after its trace"):
        kept["size"] + 1
