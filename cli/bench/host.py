"""What a call costs besides GPU time: host time, the first call, and scratch memory."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import attention, mla_attention, paged_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.runtime.gpu import import_cupy

from ..workers import run_in_workers
from .data import to_device
from .mla import BLOCK_SIZE, HEAD_DIM, SCALE
from .peers import is_installed

MakeCall = Callable[[], Callable[[], Any]]


def _ones(*shape: int) -> Any:
    return to_device(np.ones(shape, Dtype.bf16.numpy))


def _one_page(batch: int, length: int, block_size: int) -> list[Any]:
    """A table whose every entry points at page 0, and the lengths."""
    table, lengths = np.zeros((batch, length // block_size), np.int32), np.full(batch, length, np.int32)
    return [to_device(array) for array in (table, lengths)]


def _arrays(batch: int, length: int) -> list[Any]:
    """32/8 heads of 128."""
    return [_ones(batch, 32, 128), _ones(1, 16, 8, 128), _ones(1, 16, 8, 128), *_one_page(batch, length, 16)]


def _host_microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Interleaved, and in bursts short enough that the launch queue never fills and makes the host wait."""
    burst, times = 100, {name: list[float]() for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            import_cupy().cuda.Device().synchronize()
            began = time.perf_counter()
            for _ in range(burst):
                call()
            times[name].append((time.perf_counter() - began) / burst * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def _warm_calls() -> dict[str, Callable[[], Any]]:
    """A long table takes two launches, for split-KV and its merge, and a short one takes one."""
    arrays = _arrays(8, 4096)
    calls: dict[str, Callable[[], Any]] = {"warm call on CuPy arrays, us": partial(paged_attention, *arrays)}
    if is_installed("torch"):
        import torch

        if torch.cuda.is_available():
            tensors = [torch.from_dlpack(array) for array in arrays]
            q, kv = tensors[0][:, :, None], torch.randn(8, 8, 4096, 128, dtype=torch.bfloat16, device="cuda")
            sdpa = torch.nn.functional.scaled_dot_product_attention
            calls["warm call on tensors, us"] = partial(paged_attention, *tensors)
            short = [torch.from_dlpack(array) for array in _arrays(8, 512)]
            calls["warm call on tensors, short table, us"] = partial(paged_attention, *short)
            calls["PyTorch's SDPA, us"] = partial(sdpa, q, kv, kv, enable_gqa=True)
    return calls


def _new_size_microseconds() -> dict[str, float]:
    """Each call with new sizes is followed by the same call again, as an engine's first layer is by its second."""
    q, k, v, table, _ = _arrays(256, 4096)
    lengths = to_device(np.full(256, 16, np.int32))  # so short that the GPU keeps up with the host
    rows, starts = _ones(1024, 32, 128), to_device(np.arange(65, dtype=np.int32))
    step = {"block_table": table[:64], "seq_lens": lengths[:64], "cu_seqlens_q": starts, "max_seqlen_q": 1024}
    kinds = {
        "decode": [partial(paged_attention, q[:n], k, v, table[:n], lengths[:n]) for n in range(9, 257)],
        "mixed step": [partial(paged_attention, rows[:n], k, v, **step) for n in range(65, 1025, 4)],
    }
    costs = {}
    for kind, calls in kinds.items():
        calls[-1]()  # as an engine starts with its largest step, which gives the memory pool its size
        times = np.array([[timeit.timeit(call, number=1) for _ in range(2)] for call in calls]) * 1e6
        costs[f"{kind} with a new token count, us"], costs[f"the same {kind} again, us"] = np.median(times, axis=0)
    return costs


def _decode_call() -> Callable[[], Any]:
    return partial(paged_attention, *_arrays(8, 4096))


def _prefill_call() -> Callable[[], Any]:
    prompt = _ones(1, 4096, 8, 128)
    return partial(attention, prompt, prompt, prompt, causal=True)


def _mla_call() -> Callable[[], Any]:
    arrays = _ones(8, 128, HEAD_DIM), _ones(1, BLOCK_SIZE, HEAD_DIM), *_one_page(8, 1024, BLOCK_SIZE)
    return partial(mla_attention, *arrays, scale=SCALE)


def _first_call_seconds(make_call: MakeCall, cache_dir: str) -> float:
    os.environ["RTC_ATTN_CACHE_DIR"] = cache_dir
    os.environ.pop("RTC_ATTN_NO_COMPILE", None)
    call, device = make_call(), import_cupy().cuda.Device()
    device.synchronize()
    began = time.perf_counter()
    call()
    device.synchronize()
    return time.perf_counter() - began


def _in_a_new_process(make_call: MakeCall, cache_dir: str) -> float:
    with run_in_workers(_first_call_seconds, [(make_call, cache_dir)], jobs=1) as results:
        return next(results)


def _scratch_mib(batch: int, length: int) -> float:
    cupy = import_cupy()
    arrays, pool = _arrays(batch, length), cupy.cuda.MemoryPool()
    out = cupy.empty_like(arrays[0])
    with cupy.cuda.using_allocator(pool.malloc):
        paged_attention(*arrays, out=out)
    cupy.cuda.Device().synchronize()
    return float(pool.total_bytes() / 2**20)


def measure_host_costs() -> dict[str, float]:
    costs = _host_microseconds(_warm_calls()) | _new_size_microseconds()
    with tempfile.TemporaryDirectory() as cache_dir:
        costs["first call, empty cache, s"] = _in_a_new_process(_decode_call, cache_dir)
        costs["first call, warm disk cache, ms"] = _in_a_new_process(_decode_call, cache_dir) * 1e3
    for kind, make_call in (("prefill", _prefill_call), ("MLA", _mla_call)):
        with tempfile.TemporaryDirectory() as cache_dir:
            costs[f"first {kind} call, empty cache, s"] = _in_a_new_process(make_call, cache_dir)
    for batch, length in ((1, 4096), (1, 2**20), (256, 1024)):
        costs[f"scratch for {batch} x {length}, MiB"] = _scratch_mib(batch, length)
    return costs
