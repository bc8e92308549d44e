"""The table of size limits in docs/api.md: a call at a limit is launched, and one beyond it is refused by name.

Arrays have no memory here and kernels do not run, but every struct and tensor map is packed.
"""

import numpy as np
import pytest

import rtc_attn
from rtc_attn.core.targets import Vendor
from tests.support.oracle import E4M3
from tests.support.phantoms import GPUS, Phantom, ints

LENGTH = 2**30 - 1


def paged(batch=1, q_len=1, heads=1, pages=1, block_size=16, **keywords):
    q, cache = Phantom(batch, q_len, heads, 8), Phantom(pages, block_size, 1, 8)
    rtc_attn.paged_attention(q, cache, cache, ints(batch, 1024), ints(batch), **keywords)


def unpaged(batch=1, q_len=64, heads=1, keys=64, first_stride=None, **keywords):
    k = Phantom(batch, keys, 1, 8, first_stride=first_stride)
    rtc_attn.attention(Phantom(batch, q_len, heads, 8), k, k, **keywords)


def packed(tokens=64, keys=64):
    k = Phantom(keys, 1, 8)
    rtc_attn.attention(Phantom(tokens, 1, 8), k, k, cu_seqlens_q=ints(3), cu_seqlens_k=ints(3))


def mla(batch=1, q_len=1, heads=1, pages=1, block_size=16):
    q, cache = Phantom(batch, q_len, heads, 16), Phantom(pages, block_size, 16)
    rtc_attn.mla_attention(q, cache, ints(batch, 4), ints(batch), scale=1, v_dim=8)


def sparse(tokens=1, topk=4, pages=1, block_size=1, **keywords):
    q, cache = Phantom(tokens, 1, 16), Phantom(pages, block_size, 16)
    rtc_attn.sparse_mla_attention(q, cache, ints(tokens, topk), scale=1, v_dim=8, **keywords)


def prolog(tokens=1, hidden=64, heads=1, slots=1):
    weights = Phantom(hidden, 64), Phantom(hidden, 128), Phantom(64, heads * 128), Phantom(heads, 64, 64)
    small = Phantom(64), Phantom(64), Phantom(tokens, 64), Phantom(tokens, 64)
    rtc_attn.mla_prolog(Phantom(tokens, hidden), *weights, *small, Phantom(slots, 1, 128), ints(tokens))


def block(tokens=1, pages=1):
    caches = (Phantom(pages, 16, 1, 16) for _ in "kv")
    rtc_attn.block_attention(Phantom(tokens, 48), *caches, ints(2, 4), ints(2), cu_seqlens_q=ints(3))


def append(tokens=1, pages=1, block_size=1, heads=1, v_dim=8):
    caches = (Phantom(pages, block_size, heads, width) for width in (8, v_dim))
    rtc_attn.append_kv(Phantom(tokens, heads, 8), Phantom(tokens, heads, v_dim), *caches, ints(tokens))


def append_mla(tokens=1, block_size=1):
    rtc_attn.append_mla_kv(Phantom(tokens, 16), Phantom(1, block_size, 16), ints(tokens), v_dim=8)


def gather(tokens):
    rtc_attn.gather_kv(Phantom(1, 1, 1, 8), Phantom(1, 1, 1, 8), ints(tokens))


def copy(tokens):
    rtc_attn.copy_kv(Phantom(1, 1, 1, 8), Phantom(1, 1, 1, 8), ints(tokens), ints(tokens))


def rope(tokens=1, heads=1, width=8):
    rtc_attn.apply_rope(Phantom(1, tokens, heads, width), Phantom(2**33, 4), Phantom(2**33, 4))


def merge(states=2, rows=1):
    rtc_attn.merge_states(Phantom(states, rows, 8), Phantom(states, rows, dtype=np.float32))


def plan(batch):
    rtc_attn.plan_decode(ints(batch), num_q_heads=1, num_kv_heads=1, head_dim=8, kv_dtype="bf16")


def slots(tokens=1, block_size=1):
    rtc_attn.cache_slots(ints(1, 4), ints(1), block_size=block_size, num_tokens=tokens)


# A call as a function of one size; the most that it may be; and what the error says.
EXACT = {
    "decode, sequences": (lambda n: paged(batch=n), LENGTH, "sequences or tokens"),
    "decode, heads": (lambda n: paged(heads=n), 2**24, "heads"),
    "decode, pages": (lambda n: paged(pages=n), 2**31, "pages"),
    "decode, block size": (lambda n: paged(block_size=n), LENGTH, "slots in a page"),
    "prefill, pages": (lambda n: paged(q_len=64, pages=n), 2**31, "pages"),
    "prefill, tokens": (lambda n: unpaged(q_len=n), LENGTH, "sequences or tokens"),
    "prefill, packed tokens": (lambda n: packed(tokens=n), LENGTH, "sequences or tokens"),
    "prefill, keys": (lambda n: unpaged(keys=n), LENGTH, "tokens"),
    "prefill, packed keys": (lambda n: packed(keys=n), LENGTH, "tokens"),
    "masked keys": (lambda n: unpaged(keys=n, mask=rtc_attn.ColumnMask(ints(n, 2))), LENGTH, "tokens"),
    "mla, sequences": (lambda n: mla(batch=n), LENGTH, "sequences or tokens"),
    "mla, heads": (lambda n: mla(heads=n), 2**24, "heads"),
    "mla, pages": (lambda n: mla(pages=n), 2**31, "pages"),
    "mla, block size": (lambda n: mla(block_size=n), LENGTH, "slots in a page"),
    "sparse, tokens": (lambda n: sparse(tokens=n), LENGTH, "sequences or tokens"),
    "sparse, topk": (lambda n: sparse(topk=n), 2**29 - 1, "keys for a token"),
    "sparse, pages": (lambda n: sparse(pages=n, block_size=64, block_table=ints(1, 4)), 2**31, "pages"),
    "prolog, heads": (lambda n: prolog(heads=n), 2**22, "heads"),
    "prolog, slots": (lambda n: prolog(slots=n), 2**31 - 1, "slots"),
    "block, pages": (lambda n: block(pages=n), 2**31, "pages"),
    "append, block size": (lambda n: append(block_size=n), LENGTH, "slots in a page"),
    "append, channels": (lambda n: append(v_dim=n), LENGTH, "channels"),
    "append_mla, block size": (lambda n: append_mla(block_size=n), LENGTH, "slots in a page"),
    "rope, tokens": (lambda n: rope(tokens=n), LENGTH, "sequences or tokens"),
    "merge, states": (lambda n: merge(states=n), LENGTH, "states"),
    "plan, sequences": (plan, LENGTH, "sequences or tokens"),
}
# A call as a function of its warps. Blocks round them up, so the limit is a few short of the power of two.
BY_WARPS = {
    "append_kv": lambda warps: append(tokens=warps // 2),
    "append_kv, for MLA": lambda warps: append_mla(tokens=warps // 2),
    "gather_kv": lambda warps: gather(warps // 2),
    "gather_kv, for a copy": lambda warps: copy(warps // 2),
    "merge_states": lambda warps: merge(rows=warps),
    "convert": lambda warps: rtc_attn.dequantize(Phantom(2048 * warps, dtype=E4M3)),
    "find_scales": lambda warps: rtc_attn.quantize(Phantom(warps, 128), axis=-1),
    "paged_decode": lambda warps: paged(batch=warps // 32, batch_invariant=True),
    "prolog_norm": lambda warps: prolog(tokens=warps // 4),
}
# A call, sizes that it takes, and sizes that it refuses with this error.
OTHERS = {
    "prefill, rows": (unpaged, {"q_len": 2**20 - 1, "heads": 2**10}, {"q_len": 2**20}, f"pairs .* limit is {LENGTH}$"),
    "mla, rows": (mla, {"q_len": 2**15 - 1, "heads": 2**10}, {"q_len": 2**20}, f"pairs .* limit is {LENGTH}$"),
    "prefill, tiles": (unpaged, {"batch": 2**20, "q_len": 128}, {"q_len": 2**20}, f"tiles .* limit is {2**30}$"),
    "sparse, slots": (sparse, {"pages": 2**25, "block_size": 64}, {"pages": 2**25 + 1}, f"slots.* limit is {2**31}$"),
    "prolog, pairs": (prolog, {"tokens": 2**19, "heads": 2**10}, {"tokens": 2**20}, f"pairs; .* is {LENGTH}$"),
    "prolog, hidden": (prolog, {"hidden": 2**30 - 64}, {"hidden": 2**30}, f"up to {2**30 - 64}$"),
    "block, threads": (block, {"tokens": 2**31 // 3 - 1}, {"tokens": 2**31 // 3}, f"threads.* limit is {2**31}$"),
    "rope, threads": (rope, {"tokens": 2**22, "heads": 128, "width": 128}, {"heads": 129}, f"threads.* is {2**31}$"),
    "rope, heads": (rope, {"heads": LENGTH}, {"heads": 2**30}, f"limit for H and D is {LENGTH}$"),
    "cache_slots, tokens": (slots, {"tokens": LENGTH}, {"tokens": 2**30}, f"num_tokens .* limit is {LENGTH}$"),
    "cache_slots, block size": (slots, {"block_size": LENGTH}, {"block_size": 2**30}, f"limit is {LENGTH}$"),
}


@pytest.fixture(params=GPUS, ids=lambda gpu: gpu.chip.target.name)
def idle_gpu(request, monkeypatch):
    monkeypatch.setattr(Phantom, "device", request.param.index)
    return request.param


def assert_limit(gpu, within, beyond, message):
    gpu.work.clear()
    with pytest.raises(ValueError, match=message):
        beyond()
    assert not gpu.work
    within()
    assert gpu.work


@pytest.mark.parametrize("name", EXACT)
def test_a_size(idle_gpu, name):
    call, limit, what = EXACT[name]
    assert_limit(idle_gpu, lambda: call(limit), lambda: call(limit + 1), f" {limit + 1} {what}; the limit is {limit}$")


@pytest.mark.parametrize("name", OTHERS)
def test_sizes_that_share_a_limit(idle_gpu, name):
    call, within, beyond, message = OTHERS[name]
    assert_limit(idle_gpu, lambda: call(**within), lambda: call(**within | beyond), message)


@pytest.mark.parametrize("name", BY_WARPS)
def test_the_warps_of_a_launch(idle_gpu, name):
    call, limit = BY_WARPS[name], 2**26 if idle_gpu.chip.target.vendor is Vendor.amd else 2**31
    message = rf"{name.split(',')[0]} would need \d+ warps, and the limit is {limit}$"
    assert_limit(idle_gpu, lambda: call(limit - 64), lambda: call(limit), message)


def test_a_stride_that_hopper_cannot_copy_with():
    within, beyond = (lambda n=n: unpaged(batch=2, first_stride=n) for n in (2**40 - 16, 2**40))
    assert_limit(GPUS[0], within, beyond, f"k has a stride of {2**40} bytes; on Hopper the limit is {2**40 - 16}$")


def test_a_cache_that_is_addressed_by_slot_may_have_any_number_of_pages(idle_gpu):
    idle_gpu.work.clear()
    append(pages=2**40, block_size=2**10)
    assert idle_gpu.work
