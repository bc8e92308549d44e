"""Memory that a graph or a queued kernel uses stays alive, whatever the caller drops, and is given back afterwards."""

import gc
import itertools
import math
import multiprocessing
import os
import time
import weakref

import numpy as np
import pytest

from rtc_attn import ColumnMask, append_kv, attention, dequantize, quantize
from rtc_attn.compat.paddle import flashmask_attention
from rtc_attn.runtime import dlpack
from rtc_attn.runtime.arrays import LIBRARIES
from rtc_attn.runtime.graph_pools import GraphPool
from tests.support import emulator
from tests.support.arrays import normal
from tests.support.backends import Emulated, make_backend
from tests.support.dlpack_producers import Foreign, Relabelled
from tests.support.internals import arrays_beside
from tests.support.oracle import assert_same_bits
from tests.support.streams import Stream

GRAPH_NUMBERS = itertools.count(1)


@pytest.fixture
def emulated():
    return Emulated("sm_90a", num_sms=3)


def alive(references):
    gc.collect()
    return [reference() is not None for reference in references]


def test_an_emulated_graph_keeps_all_that_its_calls_use_until_it_is_destroyed(emulated, monkeypatch):
    q, mask = emulated.put(normal(1, 40, 2, 64)), ColumnMask.causal_documents([10, 30])
    attention(q, q, q, mask=mask, return_lse=True)
    made, allocate = [], emulator.guarded_bytes

    def noting(size, alignment=16):
        memory = allocate(size, alignment)
        made.extend([weakref.ref(memory.base)] * (alignment == 16))  # and not a block's shared memory
        return memory

    (uploaded,) = arrays_beside(mask, q).values()
    monkeypatch.setattr(emulator, "guarded_bytes", noting)
    emulated.gpu.capturing = next(GRAPH_NUMBERS)
    for _ in range(3):
        attention(q, q, q, mask=mask, return_lse=True)
    emulated.gpu.capturing = None
    used = [*made, weakref.ref(q), weakref.ref(uploaded)]
    del q, mask, uploaded
    assert len(made) == 3 * 3  # out, the LSE and scratch
    assert all(alive(used))
    (destroyed,) = emulated.gpu.signals
    destroyed.set()
    assert not any(alive(used))


def test_a_graph_with_a_memory_pool_keeps_only_what_the_pool_does_not(emulated, monkeypatch):
    monkeypatch.setattr(emulator.Library, "graph_pool", lambda *_: GraphPool())
    x, scale = emulated.put(np.ones(4, np.int8)), np.full(1, 2, np.float32)
    emulated.gpu.capturing = next(GRAPH_NUMBERS)
    out = dequantize(x, Relabelled(scale, (dlpack.CUDA, emulated.gpu.index)))
    used = list(map(weakref.ref, (x, out, scale)))
    del x, out, scale
    assert alive(used) == [False, False, True]


def test_borrowed_memory_is_held_until_the_stream_has_passed_the_call(emulated):
    x, used = emulated.put(np.ones(4, np.int8)), []
    for _ in range(3):
        scale = np.full(1, 2, np.float32)
        used.append(weakref.ref(scale))
        dequantize(x, Relabelled(scale, (dlpack.CUDA, emulated.gpu.index)))
    del scale
    assert alive(used) == [True] * 3
    emulated.gpu.signals[0].set()
    dequantize(x, Relabelled(np.ones(1, np.float32), (dlpack.CUDA, emulated.gpu.index)))
    assert [reference() is None for reference in used] == [True, False, False]  # with no collection
    emulated.gpu.signals[1].set()
    assert alive(used) == [False, False, True]


class OtherArray(emulator.DeviceArray):
    pass


@pytest.mark.parametrize("stream", [7, 9])
def test_a_call_on_two_libraries_arrays_takes_its_place_in_both_streams(emulated, monkeypatch, stream):
    monkeypatch.setitem(LIBRARIES, OtherArray, emulator.Library())
    LIBRARIES[OtherArray].current_stream = stream
    scale = OtherArray(np.full(1, 2, np.float32), emulated.gpu.index)
    assert (emulated.get(dequantize(emulated.put(np.ones(4, np.int8)), scale)) == 2).all()
    used = [weakref.ref(scale)]
    del scale
    assert emulated.gpu.waits == ([(7, 9, 0), (9, 7, 1)] if stream == 9 else [])
    assert alive(used) == [stream == 9]


def test_a_capture_of_only_the_other_librarys_stream_is_refused(emulated, monkeypatch):
    monkeypatch.setitem(LIBRARIES, OtherArray, emulator.Library())
    LIBRARIES[OtherArray].current_stream, emulated.gpu.is_capturing = 9, lambda stream: stream == 9
    with pytest.raises(RuntimeError, match="make the captured stream current in both libraries"):
        dequantize(emulated.put(np.ones(4, np.int8)), OtherArray(np.ones(1, np.float32), emulated.gpu.index))
    assert emulated.gpu.waits == emulated.gpu.launched == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_the_signals_alone(emulated):
    dequantize(emulated.put(np.ones(4, np.int8)), Relabelled(np.ones(1, np.float32), (dlpack.CUDA, emulated.gpu.index)))
    parent = os.getpid()
    emulated.gpu.signals[0].is_set = lambda: os.getpid() != parent and os._exit(1)
    child = multiprocessing.get_context("fork").Process(target=gc.collect)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_mask_has_a_copy_for_each_stream(emulated, monkeypatch):
    """Or a library would hand the copy's memory to the first stream while the second still reads it."""
    q, mask, copies = emulated.put(normal(1, 40, 2, 64)), ColumnMask.causal_documents([10, 30]), []
    for stream in (1, 2, 1):
        monkeypatch.setattr(LIBRARIES[emulator.DeviceArray], "current_stream", stream)
        copies += arrays_beside(mask, q).values()
    assert copies[0] is copies[2] is not copies[1]


def bystanders(backend):
    """New arrays of sevens, of every size that a call here may have freed."""
    return [backend.put(np.full(1 << bits, 7, np.uint8)) for bits in range(8, 22) for _ in range(4)]


def assert_untouched(backend, arrays):
    assert all((backend.get(x) == 7).all() for x in arrays)


@pytest.fixture
def cupy_gpu():
    return make_backend("cupy")


def dropping_calls(backend):
    """Calls that write to memory which nobody holds afterwards. Each returns what is kept."""
    q, k = backend.put((normal(1, 512, 4, 64), normal(512, 4, 64)))
    slots = backend.put(np.arange(512))

    def new(*shape):
        return backend.dense_view(backend.allocate(2 * math.prod(shape)), 0, shape)

    return {
        "an LSE that the call drops": lambda: flashmask_attention(q, q, q, causal=True),
        "an LSE that the caller drops": lambda: attention(q, q, q, return_lse=True)[0],
        "a scale": lambda: quantize(q, "int8", axis=-1)[0],
        "scratch": lambda: attention(q[:, :1], q, q, num_splits=2),
        "out": lambda: [attention(q, q, q, out=new(*q.shape)), attention(q, q, q)][1],
        "caches": lambda: append_kv(k, k, new(32, 16, 4, 64), new(32, 16, 4, 64), slots) or attention(q, q, q),
    }


DROPPED = ["an LSE that the call drops", "an LSE that the caller drops", "a scale", "scratch", "out", "caches"]


@pytest.mark.parametrize("dropped", DROPPED)
def test_a_replay_writes_to_nothing_that_was_given_back(gpu, dropped):
    call, stream = dropping_calls(gpu)[dropped], Stream(gpu)
    expected = gpu.get(call())
    result, replay = stream.capture(call)
    gc.collect()
    with stream.current():
        later = bystanders(gpu)
        replay()
    assert_untouched(gpu, later)
    assert_same_bits(gpu.get(result), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dropped", DROPPED)
def test_nor_does_one_of_pytorchs_stream_that_cupy_captured(cupy_gpu, dropped):
    tensors = make_backend("torch")
    call, stream = dropping_calls(tensors)[dropped], Stream(cupy_gpu)
    with tensors.torch.cuda.stream(tensors.torch.cuda.ExternalStream(stream.native.ptr)):
        expected = tensors.get(call())
        result, replay = stream.capture(call)
        later = bystanders(tensors)
        replay()
        assert_untouched(tensors, later)
        assert_same_bits(tensors.get(result), expected)


def test_a_graph_keeps_the_copy_of_a_mask_that_was_dropped(gpu):
    q, masks, stream = gpu.put(normal(1, 512, 2, 64)), [ColumnMask.causal_documents([200, 312])], Stream(gpu)
    with stream.current():
        expected = gpu.get(attention(q, q, q, mask=masks[0]))
    out, replay = stream.capture(lambda: attention(q, q, q, mask=masks.pop()))
    gc.collect()
    with stream.current():
        _later = bystanders(gpu)
        replay()
    assert_same_bits(gpu.get(out), expected)


def eventually(condition):
    """The driver runs a graph's destructors on a thread of its own."""
    deadline = time.monotonic() + 10
    while not (gc.collect(), condition())[1] and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.gpu
def test_a_cupy_graph_gives_its_memory_back(cupy_gpu):
    pool, calls = cupy_gpu.cupy.cuda.MemoryPool(), dropping_calls(cupy_gpu)
    with cupy_gpu.cupy.cuda.using_allocator(pool.malloc):
        replay = Stream(cupy_gpu).capture(lambda: [calls["scratch"]() for _ in range(3)])[1]
    replay()
    gc.collect()
    assert pool.used_bytes() > 0
    del replay
    assert eventually(lambda: pool.used_bytes() == 0)


def test_a_graph_reuses_what_the_caller_drops_and_nothing_that_it_keeps(gpu):
    q, stream = gpu.put(normal(1, 512, 2, 64)), Stream(gpu)

    def pointer(x):
        return LIBRARIES[type(x)].describe("out", x)[0]

    def calls():
        kept = attention(q, q, q, causal=True)[0]
        return kept, {pointer(attention(q, q, q)) for _ in range(8)}

    (kept, dropped), replay = stream.capture(calls)
    assert len(dropped - {pointer(kept)}) == len(dropped) == 1
    stream.run(replay)
    assert_same_bits(gpu.get(kept), gpu.get(attention(q, q, q, causal=True))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [Foreign, lambda x: x], ids=["DLPack", "a tensor among CuPy arrays"])
def test_a_temporary_of_another_library_outlives_the_queued_kernel(cupy_gpu, wrap):
    """CuPy's stream is busy, so PyTorch's would reuse the temporary long before the call runs."""
    tensors, stream = make_backend("torch"), Stream(cupy_gpu)
    torch, q = tensors.torch, cupy_gpu.put(normal(1, 512, 2, 64))
    k = tensors.put(normal(1, 512, 2, 64))
    expected = cupy_gpu.get(attention(q, wrap(k * 2), q))
    torch.cuda._sleep(1)
    with stream.current(), torch.cuda.stream(torch.cuda.Stream()):
        before = torch.cuda.memory_allocated()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.native.ptr)):
            torch.cuda._sleep(10**9)
        out = attention(q, wrap(k * 2), q)
        assert not stream.native.done
        for _ in range(4):
            torch.full_like(k, torch.nan)
    assert_same_bits(cupy_gpu.get(out), expected)
    assert eventually(lambda: torch.cuda.memory_allocated() <= before)


@pytest.mark.gpu
def test_a_call_waits_for_the_other_librarys_stream_and_that_for_the_call(cupy_gpu):
    tensors, stream = make_backend("torch"), Stream(cupy_gpu)
    torch, x = tensors.torch, cupy_gpu.put(np.ones(4, np.int8))
    scale, out = tensors.put((np.zeros(1, np.float32), np.zeros(4, np.float32)))
    dequantize(x, scale.fill_(0), out=out)
    with stream.current(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        dequantize(x, scale.fill_(3), out=out)
        assert out.tolist() == [3] * 4
