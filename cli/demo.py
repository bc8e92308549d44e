"""`rtc-attn demo`"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from rtc_attn import SetupError, append_kv, attention, paged_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import TARGETS
from rtc_attn.examples.activations import load_activations
from rtc_attn.jit import build
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.attention.prefill_config import PrefillSpec
from rtc_attn.runtime.gpu import current_gpu, import_cupy

from .timing import microseconds

BLOCK_SIZE = 16
ALLOWED_ERROR = 2**-7  # of the largest output: twice what rounding it to bf16 can cost

Timer = Callable[[Callable[[], Any]], float]


def _check(out: Any, expected: Any) -> None:
    expected = expected.astype(np.float32)
    error = np.abs((out if isinstance(out, np.ndarray) else out.get()).astype(np.float32) - expected).max()
    allowed = ALLOWED_ERROR * np.abs(expected).max()
    click.echo(f"  largest error against PyTorch's fp32 result: {error:.4f} (allowed: {allowed:.4f})")
    if not error <= allowed:
        raise click.ClickException("The result is wrong.")


def _decode(xp: Any, dtype: Dtype, batch: int, time_call: Timer) -> None:
    """Every sequence gets its own copy of the text in shuffled pages, and decodes one of its last tokens."""
    data = load_activations(dtype.numpy)
    tokens, kv_heads, head_dim = data["k"].shape
    pages = -(-tokens // BLOCK_SIZE)
    table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages).astype(np.int32)
    slots = xp.asarray((table[:, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(batch, -1)[:, :tokens])
    k, v = xp.asarray(data["k"]), xp.asarray(data["v"])
    k_cache, v_cache = (xp.empty((batch * pages, BLOCK_SIZE, kv_heads, head_dim), k.dtype) for _ in "kv")
    for sequence in range(batch):
        append_kv(k, v, k_cache, v_cache, slots[sequence])

    query = np.arange(batch) % len(data["q"])
    lengths = tokens - len(data["q"]) + 1 + query
    arguments = (xp.asarray(data["q"][query]), k_cache, v_cache, xp.asarray(table), xp.asarray(lengths))
    click.echo(f"paged_attention: decoding {batch} sequences of about {tokens} tokens")
    _check(paged_attention(*arguments), data["out"][query])
    took = time_call(lambda: paged_attention(*arguments))
    size = int(lengths.sum()) * kv_heads * head_dim * 2 * k.itemsize
    click.echo(f"  bandwidth: {size / 1e6:.0f} MB of cache in {took:,.0f} us, {size / took / 1e3:,.1f} GB/s")


def _prefill(xp: Any, dtype: Dtype, batch: int, time_call: Timer) -> None:
    """Every sequence takes the text's last tokens at once, as the last chunk of a prompt."""
    data = load_activations(dtype.numpy)
    (queries, heads, head_dim), tokens = data["q"].shape, len(data["k"])
    q, k, v = (xp.asarray(np.stack([data[name]] * batch)) for name in "qkv")
    click.echo(f"attention: prefilling the last {queries} of {tokens} tokens in {batch} sequences")
    _check(attention(q, k, v, causal=True), data["out"])
    took = time_call(lambda: attention(q, k, v, causal=True))
    flops = 4 * batch * heads * head_dim * sum(range(tokens, tokens - queries, -1))
    click.echo(f"  speed: {flops / 1e9:.1f} GFLOP in {took:,.0f} us, {flops / took / 1e6:.3g} TFLOP/s")


def _time_on_cpu(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e6


def _time_on_gpu(call: Callable[[], Any]) -> float:
    return microseconds([call])


def _compile_for_hopper() -> None:
    data = load_activations()
    _, heads, head_dim = data["q"].shape
    shape = DecodeShape(Dtype.bf16, Dtype.bf16, head_dim, head_dim, BLOCK_SIZE, heads // data["k"].shape[1])
    specs, began = shape.specs(TARGETS["sm_90a"]), time.perf_counter()
    decode, prefill = specs[0], next(spec for spec in specs if isinstance(spec, PrefillSpec))
    try:
        entries = [build.build(spec) for spec in (decode, prefill)]
    except SetupError as error:
        click.echo(f"The GPU kernels were not compiled: {error}")
        return
    took = time.perf_counter() - began
    click.echo(f"Compiled the same kernels for sm_90a with {entries[0].about['compiler']} in {took:.1f} s:")
    for entry in entries:
        click.echo(f"  {entry.about['label']}, {len(entry.code) >> 10} KiB")


@click.command()
def demo() -> None:
    """Decode and prefill a real model's activations, check the results and show the speed."""
    click.echo("The data are bf16 activations of layer 15 of SmolLM2-135M-Instruct.")
    try:
        gpu = current_gpu()
    except SetupError as error:
        click.echo(f"{error}\nWith no GPU, the demo runs on the NumPy path.")
        _decode(np, Dtype.bf16, 64, _time_on_cpu)
        _prefill(np, Dtype.bf16, 8, _time_on_cpu)
        _compile_for_hopper()
    else:
        dtype = gpu.chip.target.default_float16
        click.echo(f"Running on {gpu.name} ({gpu.chip.target.name}), in {dtype}.")
        _decode(import_cupy(), dtype, 512, _time_on_gpu)
        _prefill(import_cupy(), dtype, 128, _time_on_gpu)
