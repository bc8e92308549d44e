"""Every kernel gives the same bits each time. A GPU repeats it 1,000 times at a size that fills the chip.

The emulator runs the same calls twice, at a small size. A workload takes `size`, which picks the small or the large one
of two numbers, and returns a call and the arrays that it writes besides its results.
"""

import contextlib
import functools

import numpy as np
import pytest

import rtc_attn
from rtc_attn.compat.flash_attn import flash_attn_with_kvcache
from rtc_attn.compat.flash_mla import get_mla_metadata
from rtc_attn.compat.torch_npu import npu_mla_prolog_v3
from rtc_attn.experimental import Variant
from tests.support import ROOT, prolog_cases
from tests.support.arrays import noise, starts_of
from tests.support.backends import Cupy, make_backend
from tests.support.block_cases import Layer
from tests.support.column_masks import ranges_in_runs
from tests.support.mla_cases import SCALE, packed_pages, quantise_rows
from tests.support.oracle import BF16, E4M3, INT8, UINT8
from tests.support.plain_rope import tables
from tests.support.upstream_arguments import NPU_NAMES

REPEATS, PAGES = 1000, 512
WORKLOADS = {}


def launches(*kernels, **variants):
    """Lists a workload with the kernels that it must launch on Hopper, or with several sets of keywords."""

    def register(workload):
        for name, (more_kernels, keywords) in (variants or {"": ((), {})}).items():
            WORKLOADS[f"{workload.__name__} {name}".strip()] = (
                {*kernels, *more_kernels},
                functools.partial(workload, **keywords),
            )
        return workload

    return register


def placed(backend, function, *args, **keywords):
    return functools.partial(function, *backend.put(args), **{name: backend.put(x) for name, x in keywords.items()})


def ragged_batch(sequences, longest, block_size, pages):
    """A table whose rows share pages, and lengths."""
    rng = np.random.default_rng(0)
    table = rng.integers(pages, size=(sequences, longest // block_size + 1), dtype=np.int32)
    return table, rng.permutation(np.geomspace(longest, 1, sequences).round().astype(np.int32))


@launches(
    "paged_decode",
    "merge_pieces",
    bf16=((), {}),
    fp8=((), {"kv_dtype": E4M3}),
    few=((), {"sequences": (1, 3)}),
    planned=(["plan_decode"], {"is_planned": True}),
    invariant=((), {"batch_invariant": True}),
)
def decode(backend, size, sequences=(4, 48), kv_dtype=BF16, is_planned=False, **keywords):
    pages, kv_heads = size(8, PAGES), size(1, 8)
    table, lengths = backend.put(ragged_batch(size(*sequences), size(5000, 16_000), 16, pages))
    caches = (noise(seed, pages, 16, kv_heads, 128, dtype=kv_dtype) for seed in (1, 2))
    q = noise(0, size(*sequences), 4 * kv_heads, 128)
    call = placed(backend, rtc_attn.paged_attention, q, *caches, table, lengths, return_lse=True, **keywords)
    sizes = {"num_q_heads": 4 * kv_heads, "num_kv_heads": kv_heads, "head_dim": 128, "kv_dtype": kv_dtype}
    return lambda: call(plan=rtc_attn.plan_decode(lengths, **sizes) if is_planned else None), []


@launches(
    bf16=(["prefill_hopper"], {}),
    splits=(["prefill_hopper", "merge_states"], {"num_splits": 3}),
    fp8=(["prefill_hopper"], {"dtype": E4M3}),
    widened=(["prefill_hopper"], {"kv_dtype": E4M3}),
    wide=(["prefill_hopper", "merge_states"], {"head_dim": 512, "num_splits": 2}),
    wide_8_bit=(["prefill", "merge_states"], {"head_dim": 512, "kv_dtype": E4M3, "num_splits": 2}),
)
def prefill(backend, size, dtype=BF16, kv_dtype=None, head_dim=128, **keywords):
    length, kv_heads = size(270, 3000), size(1, 512 // head_dim)
    q = noise(0, 1, size(40, length), 4 * kv_heads, head_dim, dtype=dtype)
    k, v = (noise(seed, 1, length, kv_heads, head_dim, dtype=kv_dtype or dtype) for seed in (1, 2))
    return placed(backend, rtc_attn.attention, q, k, v, causal=True, return_lse=True, **keywords), []


@launches("prefill_hopper")
def prefill_tile_m_192(backend, size):
    q, k, v = (noise(seed, size(1, 3), size(1030, 3000), heads, 128) for seed, heads in enumerate((size(4, 16), 1, 1)))
    return placed(backend, rtc_attn.attention, q, k, v, causal=True, return_lse=True), []


@launches("summarize_mask", "prefill_hopper", "merge_states")
def masked(backend, size):
    keys, heads, head_dim = size(600, 40_000), size(2, 16), size(64, 128)
    q, k, v = noise(0, 1, 300, heads, head_dim), *(noise(seed, 1, keys, 2, head_dim) for seed in (1, 2))
    mask = rtc_attn.ColumnMask(ranges_in_runs(np.random.default_rng(0), (1, heads, keys, 4), 300, 170))
    return placed(backend, rtc_attn.attention, q, k, v, mask=mask, num_splits=5), []


@launches("visible_blocks", "summarize_mask", "prefill_hopper")
def variant(backend, size):
    q, k, v = (noise(seed, 1, size(900, 6000), size(1, 8), 64) for seed in range(3))
    documents = Variant(lambda score: 2 * np.tanh(score / 2), lambda q_pos, k_pos: q_pos // 300 == k_pos // 300)
    return placed(backend, rtc_attn.attention, q, k, v, variant=documents), []


@launches("dense_mask_blocks", "summarize_mask", "prefill_hopper")
def dense_mask(backend, size):
    q, k, v = (noise(seed, 1, size(900, 6000), size(1, 8), 64) for seed in range(3))
    document = np.arange(q.shape[1]) // 300
    return placed(backend, rtc_attn.attention, q, k, v, mask=document[:, None] == document), []


@launches(
    "prepare_backward",
    "finish_dq",
    bf16=(["backward_hopper"], {}),
    learned=(["backward_hopper", "bias_gradient", "sum_axes"], {"head_dim": 64, "is_learned": True}),
    wide=(["backward"], {"head_dim": 320}),
)
def backward(backend, size, head_dim=128, is_learned=False):
    length, kv_heads = size(150, 2000), size(1, 512 // head_dim)
    q, k, v, d_out = (noise(seed, 2, length, n * kv_heads, head_dim) for seed, n in enumerate((2, 1, 1, 2)))
    rules = {"bias": noise(4, length, length), "sinks": noise(5, 2 * kv_heads)} if is_learned else {}
    out, lse = placed(backend, rtc_attn.attention, q, k, v, causal=True, return_lse=True, **rules)()
    call = placed(backend, rtc_attn.attention_backward, d_out, q, k, v, causal=True, deterministic=True, **rules)
    return functools.partial(call, out, lse), []


@launches("plan_prefill", "prefill_hopper", "paged_decode", "merge_pieces")
def prompts_among_decodes(backend, size):
    pages, kv_heads = size(8, PAGES), size(2, 4)
    table, lengths = ragged_batch(size(4, 60), size(600, 6000), 16, pages)
    starts = starts_of(np.minimum(lengths, np.resize([size(20, 500), 1, 3], len(lengths))))
    arrays = noise(0, starts[-1], 4 * kv_heads, 64), *(noise(seed, pages, 16, kv_heads, 64) for seed in (1, 2))
    return placed(backend, rtc_attn.paged_attention, *arrays, table, lengths, cu_seqlens_q=starts, return_lse=True), []


@launches("paged_decode", "merge_pieces")
def drafts(backend, size):
    pages, kv_heads = size(8, PAGES), size(2, 8)
    table, lengths = ragged_batch(size(4, 48), size(600, 16_000), 16, pages)
    starts = starts_of(np.minimum(lengths, np.resize([3, 1, 2, 5], len(lengths))))  # 5 is more than the hint says
    arrays = noise(0, starts[-1] + 2, 4 * kv_heads, 64), *(noise(seed, pages, 16, kv_heads, 64) for seed in (1, 2))
    return placed(backend, rtc_attn.paged_attention, *arrays, table, lengths, cu_seqlens_q=starts, max_seqlen_q=3), []


@launches("plan_shared_prefix", "prefill_hopper", "paged_decode", "merge_shared_prefix")
def shared_prefix(backend, size):
    pages, kv_heads, keys = size(8, PAGES), size(2, 8), size(160, 4096)
    table, lengths = ragged_batch(size(10, 100), size(100, 2000), 16, pages)
    table = np.hstack([np.tile(np.arange(keys // 16, dtype=np.int32) % pages, (len(table), 1)), table])
    arrays = noise(0, len(table), 4 * kv_heads, 64), *(noise(seed, pages, 16, kv_heads, 64) for seed in (1, 2))
    return placed(backend, rtc_attn.paged_attention, *arrays, table, lengths + keys, shared_prefix=np.array([keys])), []


@launches("merge_pieces", bf16=(["mla_hopper"], {}), fp8=(["mla"], {"kv_dtype": E4M3}))
def mla(backend, size, kv_dtype=BF16):
    table, lengths = ragged_batch(size(3, 48), size(1200, 16_000), 64, size(4, 128))
    q = noise(0, len(lengths), size(16, 128 if kv_dtype == BF16 else 16), 576)
    cache = noise(1, size(4, 128), 64, 576, dtype=kv_dtype)
    return placed(backend, rtc_attn.mla_attention, q, cache, table, lengths, scale=SCALE, return_lse=True), []


@launches("mla")
def small_mla(backend, size):
    table, lengths = ragged_batch(size(2, 8), size(100, 900), 64, 16)
    arrays = noise(0, len(lengths), 16, 576), noise(1, 16, 64, 576), table, lengths
    return placed(backend, rtc_attn.mla_attention, *arrays, scale=SCALE, return_lse=True), []


@launches("mla_hopper", "merge_pieces")
def sparse_mla(backend, size):
    slots, tokens = size(128, 4096), size(2, 50)
    rows, _ = quantise_rows(noise(1, slots // 64, 64, 576, dtype=np.float32), "flashmla_656")
    indices = np.random.default_rng(0).integers(-slots // 8, slots, (tokens, size(1000, 2048)))
    arrays = noise(0, tokens, size(16, 128), 576), packed_pages(rows, "flashmla_656"), indices
    keywords = {"scale": SCALE, "kv_format": "flashmla_656", "return_lse": True}
    return placed(backend, rtc_attn.sparse_mla_attention, *arrays, **keywords), []


@launches("sparse_decode", "merge_pieces")
def sparse(backend, size):
    pages, tokens = size(8, PAGES), size(3, 48)
    indices = np.random.default_rng(0).integers(-100, 1000, (tokens, 2, size(500, 2000)))
    arrays = noise(0, tokens, 8, 64), *(noise(seed, pages, 16, 2, 64) for seed in (1, 2))
    batch = ragged_batch(tokens, 4000, 16, pages)
    return placed(backend, rtc_attn.sparse_attention, *arrays, *batch, indices, index_block=4), []


@launches("top_keys", few_heads=(["score_keys_hopper"], {"heads": 6}), many_heads=(["score_keys"], {"heads": 70}))
def select(backend, size, heads):
    pages, tokens = size(8, PAGES), size(3, 200)
    arrays = noise(0, tokens, heads, 64), noise(1, pages, 16, 64), noise(2, tokens, heads, dtype=np.float32)
    batch = ragged_batch(tokens, size(900, 60_000), 16, pages)
    return placed(backend, rtc_attn.select_keys, *arrays, *batch, topk=size(100, 2048)), []


@launches("mla_metadata")
def flash_mla_plan(backend, size):
    return placed(backend, get_mla_metadata, ragged_batch(size(9, 500), 30_000, 64, 1)[1], 16, 1), []


@launches(
    "prolog_norm",
    few=(["project"], {"tokens": (5, 8)}),
    many=(["project_hopper"], {"tokens": (17, 300)}),
    int8=(["project", "quantize_query"], {"tokens": (5, 16), "mode": 2, "q_dtype": INT8}),
)
def prolog(backend, size, tokens, mode=0, **keywords):
    tokens = size(*tokens)
    a = prolog_cases.draw(mode, tokens, hidden=size(128, 4096), q_rank=size(64, 512), heads=size(1, 128))
    cache = backend.put(np.zeros((tokens, 1, 576), BF16))
    keywords |= {"kv_cache": cache, "slots": np.arange(tokens), "return_cq": True}
    return placed(backend, rtc_attn.mla_prolog, **a, **keywords), [cache]


@launches("page_slots")
def prolog_by_pages(backend, size):
    sequences = size(2, 200)
    given = {NPU_NAMES[name]: x for name, x in prolog_cases.draw(0, 3 * sequences).items()}
    caches = backend.put(tuple(np.zeros((sequences, 4, 1, width), BF16) for width in (512, 64)))
    given |= {"kv_cache": caches[0], "kr_cache": caches[1], "cache_mode": "PA_BLK_BSND"}
    given |= {"cache_index": np.arange(sequences), "actual_seq_len": starts_of([3] * sequences)[1:]}
    call = placed(backend, npu_mla_prolog_v3, **given)
    return lambda: call()[:2], caches


@launches("block_input", "block_output")
def block(backend, size):
    counts = np.resize([size(9, 80), 1, 30], size(2, 150))
    layer = Layer(backend, len(counts), kv_dtype=UINT8, dynamic=True, prefix=3)
    keywords = layer.keywords() | {"cu_seqlens_q": starts_of(counts), "out_dtype": INT8, "out_scale": 0.03}
    arrays = layer.draw(counts.sum()), *layer.caches, layer.table, layer.lengths(counts)
    return placed(backend, rtc_attn.block_attention, *arrays, **keywords), [*layer.caches, *layer.device_scales]


@launches("extend_cache")
def flash_append(backend, size):
    sequences = size(3, 512)
    caches = backend.put(tuple(noise(seed, sequences, 96, 2, 64) for seed in (1, 2)))
    q, k, v = (noise(seed, sequences, 2, heads, 64) for seed, heads in enumerate((8, 2, 2), 3))
    keywords = dict(zip(("rotary_cos", "rotary_sin"), tables(96, 32, BF16), strict=True))
    keywords["cache_seqlens"] = np.arange(sequences, dtype=np.int32) % 90
    return placed(backend, flash_attn_with_kvcache, q, *caches, k, v, **keywords), caches


@launches("cache_slots", "append_kv", "gather_kv")
def append_copy_and_gather(backend, size):
    sequences = size(3, 256)
    caches = backend.put(tuple(np.zeros((sequences, 16, 8, 128), INT8) for _ in "kv"))
    scales = {name: backend.put(np.ones((sequences, 16, 8, 1), np.float32)) for name in ("k_scale", "v_scale")}
    table, lengths = np.random.default_rng(0).permutation(sequences)[:, None], np.full(sequences, 15)
    find = placed(backend, rtc_attn.cache_slots, table, lengths, block_size=16, num_tokens=14 * sequences)
    tokens = backend.put(tuple(noise(seed, 14 * sequences, 8, 128) for seed in (1, 2)))
    earlier = backend.put((table * 16 + np.arange(14)).ravel())

    def call():
        slots = find()
        rtc_attn.append_kv(*tokens, *caches, slots, dynamic_scales=True, **scales)
        rtc_attn.copy_kv(*caches, slots, earlier, **scales)
        return slots, *rtc_attn.gather_kv(*caches, earlier, **scales)

    return call, [*caches, *scales.values()]


@launches("find_offsets", "append_less_offsets", "offset_scores")
def key_offsets(backend, size):
    sequences = size(2, 64)
    q, k, v = backend.put(tuple(noise(seed, sequences, n, 2, 64, mean=9) for seed, n in enumerate((1, 100, 100))))

    def call():
        cache = rtc_attn.PagedKVCache(7 * sequences, num_kv_heads=2, head_dim=64, like=k, dtype="fp8_e4m3")
        cache.append(list(range(sequences)), k, v)
        return cache.attend(list(range(sequences)), q, return_lse=True)

    return call, []


@launches("append_packed")
def append_packed_rows(backend, size):
    pages = size(1, 128)
    cache, slots = backend.put(np.zeros((pages, 64, 656), UINT8)), np.random.default_rng(0).permutation(pages * 64)
    call = placed(backend, rtc_attn.append_mla_kv, noise(0, len(slots), 576), cache, slots, kv_format="flashmla_656")
    return call, [cache]


@launches("apply_rope")
def rope(backend, size):
    return placed(backend, rtc_attn.apply_rope, noise(0, 2, size(5, 1000), 16, 128), *tables(1000, 128)), []


@launches("find_scales", "convert", whole=((), {}), by_row=((), {"axis": -1}))
def quantize(backend, size, **keywords):
    return placed(backend, rtc_attn.quantize, noise(0, size(3, 1000), 4500), **keywords), []


def arrays_in(results):
    if isinstance(results, tuple):
        return [array for part in results for array in arrays_in(part)]
    return [] if results is None else [results]


def bits_of(array):
    return getattr(array, "values", array).view(f"u{array.dtype.itemsize}")


def poisoned_allocations(backend):
    """Or a kernel that reads or writes too late would find the right values from the call before."""
    if not isinstance(backend, Cupy):
        return contextlib.nullcontext()  # the emulator always does this
    allocate = backend.cupy.cuda.get_allocator()

    def poisoned(size):
        memory = allocate(size)
        memory.memset_async(0xFF, size)
        return memory

    return backend.cupy.cuda.using_allocator(poisoned)


def assert_repeats(backend, name, size, repeats):
    kernels, workload = WORKLOADS[name]
    call, written = workload(backend, size)
    blanks = [bits_of(array).copy() for array in written]

    def run():
        for array, blank in zip(written, blanks, strict=True):
            bits_of(array)[...] = blank
        with poisoned_allocations(backend):
            return arrays_in(call())

    launched = {kernel.label.split()[0] for kernel in rtc_attn.Kernels.of_call(run)}
    assert launched >= kernels or not backend.gpu.chip.target.wgmma
    results = run()
    assert all(np.isfinite(backend.get(result).astype(np.float32)).all() for result in results)
    firsts = [bits_of(array).copy() for array in (*results, *written)]
    flipped = [first ^ first for first in firsts]
    for _ in range(repeats):
        for array, first, bits in zip((*run(), *written), firsts, flipped, strict=True):
            bits |= bits_of(array) ^ first
    on_host = backend.get if isinstance(backend, Cupy) else np.asarray
    assert [np.count_nonzero(on_host(bits)) for bits in flipped] == [0] * len(flipped)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_thousand_calls_give_the_same_bits(name):
    assert_repeats(make_backend("cupy"), name, max, REPEATS)


@pytest.mark.parametrize("name", WORKLOADS)
def test_an_emulated_call_launches_its_kernels_and_gives_the_same_bits_again(name):
    assert_repeats(make_backend("emulated-sm_90a"), name, min, 1)


def test_the_workloads_cover_every_kernel():
    sources = ROOT.glob("kernel_src/**/*.cu")
    assert {kernel for kernels, _ in WORKLOADS.values() for kernel in kernels} == {path.stem for path in sources}
