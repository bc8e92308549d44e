"""Streams, graphs, threads and DLPack."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rtc_attn import append_kv, attention, block_attention, dequantize, paged_attention, plan_decode
from rtc_attn.core.dtypes import Dtype
from rtc_attn.runtime import dlpack
from rtc_attn.runtime.arrays import LIBRARIES, borrow
from rtc_attn.runtime.arrays import Torch as TorchLibrary
from tests.support.arrays import junk
from tests.support.backends import Emulated, Torch, only_cupy
from tests.support.commands import run_python
from tests.support.decode_cases import Case, Inputs
from tests.support.dlpack_producers import Foreign, Relabelled, Unversioned
from tests.support.emulator import DeviceArray, EmulatedGpu
from tests.support.oracle import BF16, E4M3, assert_empty, assert_same_bits
from tests.support.prefill_cases import UnpagedInputs, ragged
from tests.support.streams import Stream, refill


@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_replays_with_other_lengths(gpu, planned):
    shapes = [(24, 8, 64), (500, 16, 2, 64), (500, 16, 2, 64), (24, 400), (24,)]
    blanks = [np.full(shape, -1 if len(shape) == 2 else 0, BF16 if len(shape) > 2 else np.int32) for shape in shapes]
    arrays, stream = [gpu.put(x) for x in blanks], Stream(gpu)

    def step():
        plan = plan_decode(arrays[4], num_q_heads=8, num_kv_heads=2, head_dim=64, kv_dtype=BF16) if planned else None
        return paged_attention(*arrays, plan=plan, return_lse=True), plan

    ((out, lse), _plan), replay = stream.capture(step)
    for lengths in ((5, 900) + (0,) * 22, (0,) * 23 + (6000,), tuple(range(1, 240, 10))):
        inputs = Inputs(Case("replayed", lengths=lengths))
        refill(gpu, arrays, blanks, inputs.args)
        stream.run(replay)
        inputs.check(gpu.get(out), gpu.get(lse))


@pytest.mark.parametrize("is_paged", [True, False])
def test_a_prefill_graph_replays_with_other_lengths(gpu, is_paged):
    """600 packed rows and 24 sequences, of which most are padding at first."""
    keys, lengths = junk((150, 16, 2, 64) if is_paged else (2400, 2, 64), BF16), np.zeros(24, np.int32)
    starts = np.zeros(25, np.int32)
    lookup = np.full((24, 70), -1, np.int32) if is_paged else starts
    blanks = [junk((600, 4, 64), BF16), keys, keys, lookup, lengths, starts]
    arrays, stream = [gpu.put(x) for x in blanks], Stream(gpu)

    def step():
        if is_paged:
            return paged_attention(*arrays[:5], cu_seqlens_q=arrays[5], return_lse=True)
        named = dict(zip(("cu_seqlens_k", "seq_lens_k", "cu_seqlens_q"), arrays[3:], strict=True))
        return attention(*arrays[:3], **named, causal=True, return_lse=True)

    results, replay = stream.capture(step)
    for lengths, q_lens in (
        ((5, 900) + (0,) * 22, (1, 200) + (0,) * 22),
        ((0,) * 23 + (600,), (0,) * 23 + (600,)),
        (tuple(range(1, 120, 5)), tuple(range(24))),
    ):
        inputs = (Inputs if is_paged else UnpagedInputs)(ragged("replayed", lengths, q_lens))
        named = ["cu_seqlens_q"] if is_paged else ["cu_seqlens_k", "seq_lens_k", "cu_seqlens_q"]
        refill(gpu, arrays, blanks, [*inputs.args, *(inputs.keywords[name] for name in named)])
        stream.run(replay)
        (out, lse), used = map(gpu.get, results), sum(q_lens)
        inputs.check(out[:used], lse[:used])
        assert_empty(out[used:], lse[used:])


# Prefill has more work tiles here than a GPU has SMs, so that its blocks take them from a counter.
@pytest.mark.parametrize("shape", [{}, {"q_len": 1200, "heads": (16, 2)}], ids=["decode", "prefill"])
def test_two_graphs_at_once_share_nothing_with_each_other_or_later_arrays(gpu, shape):
    runs = []
    for name in ("one", "two"):
        inputs, stream = Inputs(Case(name, lengths=(3000, 500), **shape)), Stream(gpu)
        arrays = [gpu.put(x) for x in inputs.args]
        results, replay = stream.capture(lambda a=arrays: [paged_attention(*a) for _ in range(4)])
        with stream.current():
            bystanders = [gpu.put(np.full(size, 7, np.uint8)) for size in (1 << 12, 1 << 19, 1 << 20)]
        runs.append((stream, replay, results, gpu.get(paged_attention(*arrays)), bystanders, arrays))
    for _ in range(50):
        for run in runs:
            run[1]()
    for stream, _, results, expected, bystanders, _ in runs:
        stream.native.synchronize()
        for result in results:
            assert_same_bits(gpu.get(result), expected)
        assert all((gpu.get(x) == 7).all() for x in bystanders)


def test_each_call_sees_the_append_before_it(gpu):
    """In a graph the kernels follow one another as closely as they can."""
    steps, stream = 40, Stream(gpu)
    caches = [gpu.put(np.zeros((64, 16, 2, 64), BF16)) for _ in "kv"]
    zeros = gpu.put(np.zeros((1024, 2, 64), BF16))
    values = [gpu.put(np.full((1024, 2, 64), step, BF16)) for step in range(steps)]
    q, slots, table, length = map(
        gpu.put, (np.ones((1, 8, 64), BF16), np.arange(1024), np.arange(64)[None], np.array([1024]))
    )

    def work():
        return [append_kv(zeros, v, *caches, slots) or paged_attention(q, *caches, table, length) for v in values]

    outs, replay = stream.capture(work)
    stream.run(replay)
    assert all((gpu.get(out) == step).all() for step, out in enumerate(outs))


def test_each_call_sees_the_table_and_length_written_just_before_it(gpu):
    """The decode kernel starts while the kernel that writes them still runs."""
    stream, steps = Stream(gpu), 60
    values = (np.zeros((1, 64)) + np.add.outer(np.arange(steps), np.arange(16))[..., None, None]).astype(BF16)
    q, k, v = map(gpu.put, (np.ones((1, 4, 64), BF16), np.zeros_like(values), values))
    rows = [gpu.put(np.array([step, 1 + 2 * (step % 4)], np.int32).view(np.float32)) for step in range(steps)]
    memory, int32 = gpu.allocate(8), np.dtype(np.int32)
    both = gpu.view(memory, 0, (2,), (4,), np.dtype(np.float32))
    table, length = gpu.view(memory, 0, (1, 1), (4, 4), int32), gpu.view(memory, 4, (1,), (4,), int32)

    def step(row):
        dequantize(row, out=both)  # copies the bits
        return paged_attention(q, k, v, table, length)

    outs, replay = stream.capture(lambda: [step(row) for row in rows])
    stream.run(replay)
    for page, out in enumerate(outs):
        assert (gpu.get(out) == page + page % 4).all()


def test_each_step_of_block_attention_sees_the_qkv_written_just_before_it(gpu):
    """Before their PDL wait, its first kernel and the merge warm the icache on the last step's qkv and splits."""
    stream, steps, length = Stream(gpu), 60, 8192
    caches = [gpu.put(np.zeros((length // 16, 16, 2, 64), BF16)) for _ in "kv"]
    table, lengths = gpu.put(np.arange(length // 16)[None]), gpu.put(np.array([length]))
    rows = [gpu.put(np.full((1, 12 * 64), 4 + step, BF16)) for step in range(steps)]  # the new key takes all weight
    qkv = gpu.put(np.zeros((1, 12 * 64), BF16))

    def step(row):
        dequantize(row, out=qkv)
        return block_attention(qkv, *caches, table, lengths)

    outs, replay = stream.capture(lambda: [step(row) for row in rows])
    stream.run(replay)
    assert all((gpu.get(out) == 4 + step).all() for step, out in enumerate(outs))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_list_is_refused_during_capture(gpu):
    inputs = Inputs(Case("list"))
    arrays = [gpu.put(x) for x in inputs.args[:4]]
    with pytest.raises(TypeError, match="seq_lens is a Python list"):
        Stream(gpu).capture(lambda: paged_attention(*arrays, inputs.args[4].tolist()))


def test_a_list_is_refused_during_an_emulated_capture(monkeypatch):
    backend, inputs = Emulated("sm_90a"), Inputs(Case("list"))
    monkeypatch.setattr(backend.gpu, "capturing", True)
    with pytest.raises(TypeError, match="seq_lens is a Python list"):
        backend.call(paged_attention, *inputs.args[:4], inputs.args[4].tolist())


@pytest.mark.parametrize("q_len", [None, 40], ids=["decode", "prefill"])
def test_threads(backend, q_len):
    cases = [Inputs(Case(f"thread {n}", lengths=(100 + n, 7), q_len=q_len)) for n in range(4)]
    arrays = [[backend.put(x) for x in inputs.args] for inputs in cases]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda a: paged_attention(*a), arrays * 5))
    for inputs, out in zip(cases * 5, outs, strict=True):
        assert_same_bits(backend.get(out), inputs.run(backend)[0])


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_dlpack_producers_are_used_in_place(place):
    backend, inputs = Torch(place), Inputs(Case("foreign", kv_dtype=E4M3, layout="HND"))
    inputs.args[1] = np.ascontiguousarray(inputs.args[1].swapaxes(1, 2)).swapaxes(1, 2)
    arrays = [Foreign(backend.put(x)) for x in inputs.args]
    out, lse = paged_attention(*arrays, **inputs.keywords)
    assert type(out).__module__ == {"cpu": "numpy", "cuda": "cupy"}[place]
    inputs.check(*(x.get() if place == "cuda" else x for x in (out, lse)))

    mine = backend.put(np.zeros(out.shape, BF16))
    given = Foreign(mine)
    assert paged_attention(*arrays, layout="HND", out=given) is given
    assert_same_bits(backend.get(mine), out.get() if place == "cuda" else out)


def test_a_read_only_dlpack_export_is_not_written():
    out = np.zeros(4, np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        dequantize(np.ones(4, np.int8), out=Foreign(out))


def test_an_unversioned_dlpack_capsule_is_read_but_not_written():
    k, caches = np.ones((1, 2, 8), np.float16), np.zeros((2, 1, 4, 2, 8), np.float16)
    with pytest.raises(ValueError, match=r"v_cache is read-only.*DLPack capsule from before version 1\.0"):
        append_kv(k, k, caches[0], Unversioned(caches[1]), [0])
    with pytest.raises(ValueError, match="out is read-only"):
        dequantize(k, out=Unversioned(caches[0, :, 0]))
    assert not caches.any()
    append_kv(Unversioned(k), Unversioned(k), *caches, [0])
    assert (caches[:, 0, 0] == 1).all()


@pytest.mark.parametrize("device_type", [3, 11], ids=["CUDA", "ROCm"])
def test_pinned_dlpack_memory_is_the_cpus(device_type):
    pinned = Relabelled(np.arange(4, dtype=np.int8), (device_type, 0))
    assert dequantize(pinned, out_dtype="fp32").tolist() == [0, 1, 2, 3]
    assert pinned.asked[0][0] is None


def test_a_dlpack_producer_is_asked_with_its_device_current():
    backend = Emulated("gfx942")
    producer, before = Relabelled(np.zeros(4, np.int8), (dlpack.ROCM, backend.gpu.index)), EmulatedGpu.current.index
    assert before != backend.gpu.index
    borrow("x", producer, LIBRARIES[DeviceArray])
    assert producer.asked == [(LIBRARIES[DeviceArray].current_stream, backend.gpu.index)]
    assert EmulatedGpu.current.index == before


def test_another_major_version_of_dlpack_is_not_read():
    with pytest.raises(ValueError, match=r"x comes as DLPack 2\.\d; it needs 1\.x"):
        dequantize(Relabelled(np.ones(4, np.int8), changes={0: 2}))


def test_every_dtype_that_pytorch_exports_keeps_its_meaning():
    torch = pytest.importorskip("torch")
    for dtype in set(Dtype) - {Dtype.uint8_offset, Dtype.nvfp4}:  # both come as uint8
        tensor = torch.empty(2, dtype=getattr(torch, dtype.numpy.name))
        assert borrow("x", Foreign(tensor), None).dtype is dtype


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_tensor_with_no_memory_is_refused():
    torch = pytest.importorskip("torch")
    plain = torch.ones(2, 4, dtype=torch.int8)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2, 4, dtype=torch.int8)
    for call in (
        lambda: dequantize(fake),
        lambda: dequantize(plain.to_sparse()),
        lambda: torch.vmap(dequantize)(plain),
    ):
        with pytest.raises(TypeError, match=r"x is a \w+ with no memory of its own"):
            call()
    assert dequantize(plain[:0]).shape == (0, 4)


@pytest.mark.parametrize(("has_private_call", "current"), [(True, 1), (True, 0), (False, 1)])
def test_pytorchs_quick_allocation_is_used_only_on_its_current_device(monkeypatch, has_private_call, current):
    torch = pytest.importorskip("torch")
    guards, public, seen = torch._C._dynamo.guards, torch.empty_strided, []

    def empty_strided(shape, strides, dtype, device):
        seen.append(device)
        return public(shape, strides, dtype=dtype)

    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current, raising=False)
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    if not has_private_call:
        monkeypatch.delattr(guards, "_empty_strided_cuda")
    tensor, pointer = TorchLibrary().allocator((np.int64(3), 5), Dtype.bf16, 1)()
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()) == ((3, 5), (5, 1), torch.bfloat16, pointer)
    assert seen == ([] if has_private_call and current == 1 else [torch.device("cuda", 1)])


@pytest.mark.parametrize("device_type", [dlpack.CUDA, dlpack.ROCM])
@pytest.mark.parametrize(
    ("target", "stream", "spelled"), [("sm_90a", 0, 1), ("gfx942", 0, 0), ("gfx942", 0x7F00, 0x7F00)]
)
def test_a_streams_spelling_follows_the_gpu_and_not_the_array(monkeypatch, device_type, target, stream, spelled):
    """Paddle's ROCm build reports its arrays as CUDA's."""
    monkeypatch.setattr(LIBRARIES[DeviceArray], "current_stream", stream)
    producer = Relabelled(np.zeros(4, np.int8), (device_type, Emulated(target).gpu.index))
    borrow("x", producer, LIBRARIES[DeviceArray])
    assert producer.asked[0][0] == spelled


SERVE = """
from tests.support.backends import Cupy
from tests.support.decode_cases import Case, Inputs, slopes
from tests.support.oracle import FP16
for lengths in ((1,), (700, 3), (20,) * 300):
    for more in ({}, {"q_len": 5}, {"arrays": {"alibi_slopes": slopes}}, {"options": {"batch_invariant": True}}):
        inputs = Inputs(Case("served", lengths=lengths, heads=(4, 1), dtype=FP16, **more))
        inputs.run_and_check(Cupy())
"""


@only_cupy
def test_a_warmed_cache_serves_any_batch_without_compiling(gpu, empty_cache):
    def serve():
        environment = os.environ | {"RTC_ATTN_NO_COMPILE": "1"}
        return subprocess.run([sys.executable, "-c", SERVE], env=environment, capture_output=True, text=True)

    command = serve().stderr.splitlines()[-1].split()
    assert command[:3] == ["rtc-attn", "compile", "--warm"]
    run_python("-m", "cli", *command[1:])
    assert serve().returncode == 0
