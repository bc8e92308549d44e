"""Bad values in every index array that a kernel reads, many in one call, against what docs/api.md promises.

A stray access is caught by the emulator's guard pages, by `make asan`, or by compute-sanitizer with --no-memory-pool.
The cases keep to kernels that other tests build.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest

import rtc_attn
from rtc_attn.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from rtc_attn.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from rtc_attn.compat.torch_npu import npu_mla_prolog_v3
from rtc_attn.ops.attention.plan import DecodePlan
from tests.support import (
    block_cases,
    emulator,
    flash_cases,
    flash_mla_cases,
    mla_cases,
    nvfp4_cases,
    plain_rope,
    prolog_cases,
    sparse_cases,
)
from tests.support.arrays import by_slot, junk, random
from tests.support.column_masks import FORMS, dense_without_causal
from tests.support.decode_cases import PLAN_SIZES, Case, Inputs, key_bias
from tests.support.faults import assert_nan_only_in
from tests.support.internals import boundaries_of
from tests.support.oracle import BF16, E4M3, assert_empty, assert_same_bits, assert_same_results
from tests.support.prefill_cases import OPEN, UnpagedInputs, long, ragged
from tests.support.prolog_cases import Cache
from tests.support.upstream_arguments import npu_arguments

both_widths = pytest.mark.parametrize("width", [np.int32, np.int64], ids=["int32", "int64"])


@pytest.fixture
def rng():
    return np.random.default_rng(9)


@pytest.fixture(autouse=True)
def _random_scratch(monkeypatch):
    """As on a GPU. The emulator's usual bytes read as -1, which a kernel that trusted its scratch might survive."""
    noise = functools.partial(np.random.default_rng(0).integers, 128, size=251, dtype=np.uint8)
    emulator.on_allocation(monkeypatch, lambda memory: np.copyto(memory, np.resize(noise(), memory.size)))


def outside(end, width, rng):
    """Values that are not in range(end). The low words of some 64-bit ones are."""
    limits = np.iinfo(width)
    values = [-1, end, 2**30, limits.min, limits.max, rng.integers(limits.min, 0), rng.integers(end, limits.max)]
    return np.array(values + [2**31, 2**32 + int(end) - 1, -(2**32)] * (width is np.int64), width)


def scrambled(good, width, rng):
    """A third of the entries stay, a third lie near the others, where they look right, and the rest far away."""
    top = int(good[good < 2**30].max(initial=0)) + 2
    choices = good, rng.integers(-2, top + 1, good.shape), rng.choice(outside(top, width, rng), good.shape)
    return np.choose(rng.integers(3, size=good.shape), choices).astype(width)


def call(device, function, *args, written=(), **keywords):
    """The results, then the `written` keywords afterwards. No other array may change, nor a row beside those."""
    fenced = {name: np.concatenate([x[:1], x, x[:1]]) for name in written for x in [keywords.pop(name)]}
    given = dict(enumerate(args)) | keywords | fenced
    placed = {name: device.put(x) for name, x in given.items()}
    named = {name: placed[name] for name in keywords} | {name: placed[name][1:-1] for name in fenced}
    results = function(*(placed[n] for n in range(len(args))), **named)
    for name, before in given.items():
        if isinstance(before, np.ndarray):
            kept = [0, -1] if name in fenced else ...
            assert_same_bits(device.get(placed[name])[kept], before[kept])
    results = results if isinstance(results, tuple) else (results,)
    return [device.get(x) for x in results if hasattr(x, "shape")] + [device.get(named[name]) for name in fenced]


def attend(device, inputs, **more):
    blank = inputs.blank_out()
    return call(device, inputs.function, *inputs.args, **inputs.keywords | more, out=blank, written=["out"])[:2]


def assert_only_these_are_nan(inputs, sequences, out, lse):
    is_faulty = np.isin(np.arange(len(inputs.q_lens)), sequences)
    rows = np.repeat(is_faulty, inputs.q_lens) if inputs.is_packed else is_faulty
    assert_nan_only_in(rows, inputs, out, lse)


MLA_SIZES = PLAN_SIZES | {"num_q_heads": 2, "num_kv_heads": 1, "head_dim": 576, "mla": True}
MIXED = (1, 9, 3, 20)
ATTENTION = {
    "decode": (Inputs, Case("")),
    "decode, padded, in fixed splits": (Inputs, Case("", q_len=2, padding=(3,), options={"batch_invariant": True})),
    "decode, a scale for each token": (Inputs, Case("", kv_dtype=E4M3, kv_scales="token", layout="HND")),
    "decode, packed": (Inputs, Case("", q_len=(1,))),
    "decode, nvfp4": (nvfp4_cases.Inputs, Case("", dims=(128, 128))),
    "decode, unpaged": (UnpagedInputs, long("", q_len=1, padding=(0, 2))),
    "prefill": (Inputs, long("", q_len=17)),
    "prefill, pages of 3, a bias": (Inputs, long("", q_len=17, block_size=3, arrays={"bias": key_bias})),
    "prefill among decodes, split": (Inputs, ragged("", q_len=MIXED, options={"num_splits": 2})),
    "prefill, nvfp4": (nvfp4_cases.Inputs, long("", q_len=17, heads=(8, 2), dims=(128, 128), layout="HND")),
    "prefill, unpaged": (UnpagedInputs, long("", q_len=17, options=OPEN)),
    "prefill, unpaged and packed": (UnpagedInputs, ragged("", q_len=MIXED, padding=(5, 0))),
    "mla": (mla_cases.Inputs, mla_cases.Case("", heads=(2, 1), block_size=64)),
    "mla, packed and padded": (mla_cases.Inputs, mla_cases.Case("", heads=(1, 1), q_len=(1, 2), padding=(0, 7))),
}
LARGE = {
    "large prefill": (Inputs, long("", q_len=17, heads=(2, 1), dims=(128, 128))),
    "large mla": ATTENTION["mla"],
}
SPARSE = {
    "sparse": (sparse_cases.AttentionInputs, sparse_cases.Case("", q_len=(2, 1, 1), index_block=4)),
    "sparse, batched": (sparse_cases.AttentionInputs, sparse_cases.Case("", q_len=2)),
    "sparse, nvfp4": (nvfp4_cases.SparseInputs, sparse_cases.Case("", index_block=4)),
    "sparse mla": (mla_cases.SparseInputs, mla_cases.Case("", heads=(2, 1), topk=40, topk_lens=(40, 9, 33))),
    "sparse mla, by position": (
        mla_cases.SparseInputs,
        mla_cases.Case("", heads=(2, 1), topk=40, by_position=True, q_len=(2, 1, 1), block_size=4),
    ),
}


def batch_of(form, count, width):
    """The form's tuples repeat. The second sequence is long enough to be split."""
    kind, case = (ATTENTION | SPARSE | LARGE)[form]
    repeated = {
        name: tuple(np.resize(value, count).tolist())
        for name in ("q_len", "padding", "topk_lens")
        if isinstance(value := getattr(case, name, None), tuple)
    }
    lengths = (20, 270, *(20 + n * 7 % 23 for n in range(count - 2)))
    inputs = kind(replace(case, name=form, lengths=lengths, index_dtype=width, **repeated))
    if kind is UnpagedInputs and case.q_len != 1:
        inputs.keywords["seq_lens_q"] = np.array(inputs.q_lens, width)
    return inputs


def entries_of(inputs, b, rng):
    """Where sequence b has a value to spoil: the array, the place in it, and the least that is too large."""
    keywords, case = inputs.keywords, inputs.case
    if isinstance(inputs, UnpagedInputs):
        capacity = np.diff(keywords["cu_seqlens_k"])[b] if inputs.is_packed else inputs.args[1].shape[1]
        entries = [(keywords["seq_lens_k"], b, capacity + 1)]
        return entries + [(keywords["seq_lens_q"], b, inputs.q_lens[b] + 1) for _ in {"seq_lens_q"} & set(keywords)]
    table, seq_lens = inputs.args[-2:]
    capacity = keywords["bias"].shape[-1] if "bias" in keywords else table.shape[1] * case.block_size
    seen_by_all = inputs.padding[b] + rng.integers(case.lengths[b] - inputs.q_lens[b] + 1)
    return [(table, (b, seen_by_all // case.block_size), inputs.pages), (seq_lens, b, capacity + 1)]


@both_widths
@pytest.mark.parametrize("form", ATTENTION)
def test_each_bad_length_or_page_spoils_its_own_sequence_alone(device, form, width, rng):
    values = len(outside(1, width, rng))
    inputs = batch_of(form, 2 * values + 8, width)
    free, faulty = [1, *rng.permutation(np.arange(2, len(inputs.q_lens)))], []
    for n in range(2 * values):
        faulty.append(free.pop(0))
        entries = entries_of(inputs, faulty[-1], rng)
        array, place, end = entries[n // values % len(entries)]
        array[place] = outside(end, width, rng)[n % values]
    if "kv_starts" in inputs.keywords:
        faulty += free[:2]
        inputs.keywords["kv_starts"][free[:2]] = -1, np.iinfo(width).min
    assert_only_these_are_nan(inputs, faulty, *attend(device, inputs))


@both_widths
@pytest.mark.parametrize("form", [form for form, (_, case) in ATTENTION.items() if case.padding])
def test_padding_beyond_the_length_hides_every_key(device, form, width, rng):
    inputs = batch_of(form, 6, width)
    starts = outside(400, width, rng)
    inputs.keywords["kv_starts"] = np.resize(starts[starts > 0][::-1], 6)
    assert_empty(*attend(device, inputs))


def is_indices(x):
    return isinstance(x, np.ndarray) and x.dtype in (np.int32, np.int64)


def rounds_of_junk(given, width, rng):
    """Arguments in which each index array alone is junk, and then all are. Offsets also fall, and swing to and fro."""
    names = [name for name, x in given.items() if is_indices(x)]
    for spoiled in [*([name] for name in names), names]:
        yield given | {name: scrambled(given[name], width, rng) for name in spoiled}
    for name in (name for name in names if str(name).startswith(("cu_seqlens", "actual_seq_len"))):
        offsets = given[name].astype(width)
        yield given | {name: offsets[::-1].copy()}
        yield given | {name: np.resize(offsets[[0, -1]], offsets.shape)}


@both_widths
@pytest.mark.parametrize("form", ATTENTION | SPARSE)
def test_attention_stays_inside_its_arrays_whatever_they_hold(device, form, width, rng):
    inputs = batch_of(form, 6, width)
    given = dict(enumerate(inputs.args)) | inputs.keywords
    for arguments in [*rounds_of_junk(given, width, rng), given]:
        inputs.args = [arguments[n] for n in range(len(inputs.args))]
        results = attend(device, inputs, **{name: arguments[name] for name in inputs.keywords})
    inputs.check(*results)


@both_widths
def test_so_does_select_keys(device, width, rng):
    inputs = sparse_cases.SelectionInputs(sparse_cases.SelectionCase("", q_len=(2, 1, 0, 5, 2, 1), index_dtype=width))
    given, expected = dict(enumerate(inputs.args)) | inputs.keywords, inputs.expected()
    for arguments in [*rounds_of_junk(given, width, rng), given]:
        args, keywords = [arguments[n] for n in range(5)], {name: arguments[name] for name in inputs.keywords}
        chosen, _ = call(device, rtc_attn.select_keys, *args, **keywords, out=0 * expected, written=["out"])
    assert_same_bits(chosen, expected)


@pytest.mark.parametrize("form", LARGE)
def test_so_do_the_kernels_of_large_calls(hopper, as_if_large, form, rng):
    test_each_bad_length_or_page_spoils_its_own_sequence_alone(hopper, form, np.int32, rng)
    test_attention_stays_inside_its_arrays_whatever_they_hold(hopper, form, np.int32, rng)


@both_widths
def test_falling_key_offsets_spoil_only_the_sequences_that_they_leave_no_room(device, width, rng):
    inputs = batch_of("prefill, unpaged and packed", 8, width)
    offsets = inputs.keywords["cu_seqlens_k"]
    offsets[[0, 2, 3, 6, 7, 8]] = np.iinfo(width).min, offsets[2], offsets[2] - 1, offsets[6], np.iinfo(width).max, -1
    out, lse = attend(device, inputs)
    moved = slice(*inputs.keywords["cu_seqlens_q"][3:5])  # sequence 3 now starts among other keys, which is no fault
    out[moved], lse[moved] = (part[moved] for part in inputs.expected())
    assert_only_these_are_nan(inputs, [2, 7], out, lse)


@both_widths
def test_each_bad_page_in_a_list_spoils_its_own_token_alone(device, width, rng):
    inputs = mla_cases.SparseInputs(
        mla_cases.Case("pages", (50,) * 14, heads=(2, 1), topk=40, by_position=True, index_dtype=width)
    )
    pages = outside(inputs.pages, width, rng)
    faulty = rng.permutation(14)[: len(pages)]
    for b, page in zip(faulty, pages, strict=True):
        inputs.table[b, rng.choice(inputs.positions[b, inputs.is_used[b]]) // 16] = page
    assert_only_these_are_nan(inputs, faulty, *attend(device, inputs))


@both_widths
@pytest.mark.parametrize("is_mla", [False, True])
def test_a_plan_for_junk_changes_nothing(device, is_mla, width, rng):
    inputs = batch_of("mla" if is_mla else "decode", 6, width)
    sizes = MLA_SIZES if is_mla else PLAN_SIZES
    for count, has_padding in ((6, False), (6, True), (2, False), (300, False)):
        seq_lens, kv_starts = (device.put(scrambled(rng.integers(999, size=count), width, rng)) for _ in range(2))
        plan = rtc_attn.plan_decode(seq_lens, **sizes, kv_starts=kv_starts if has_padding else None)
        inputs.check(*attend(device, inputs, plan=plan))


@pytest.mark.parametrize("form", ["decode", "decode, packed", "mla"])
def test_a_plan_that_holds_junk_causes_no_stray_access(device, form, rng):
    """As one does that a kernel prefetches while it is being written."""
    inputs = batch_of(form, 6, np.int32)
    plan = rtc_attn.plan_decode(device.put(inputs.args[-1]), **MLA_SIZES if form == "mla" else PLAN_SIZES)
    for _ in range(12):
        attend(device, inputs, plan=DecodePlan(device.put(scrambled(device.get(boundaries_of(plan)), np.int32, rng))))
    inputs.check(*attend(device, inputs, plan=plan))


@pytest.mark.parametrize(
    "form", [form for form, (_, case) in (ATTENTION | SPARSE).items() if type(case.q_len) is tuple]
)
@pytest.mark.parametrize("count", [6, 70])
def test_query_offsets_that_fall_make_every_result_nan(device, form, count):
    """As when a buffer for more sequences is padded with zeros."""
    inputs = batch_of(form, count, np.int32)
    inputs.keywords["cu_seqlens_q"][-1] = 0
    zeros = np.zeros_like(inputs.expected()[0], BF16)
    out, lse, _ = call(device, inputs.function, *inputs.args, **inputs.keywords, out=zeros, written=["out"])
    assert np.isnan(out).all()
    assert np.isnan(lse).all()


@pytest.mark.parametrize(("causal", "entries"), FORMS)
def test_junk_in_a_column_mask_is_only_compared(device, causal, entries, rng):
    """Beside a bad length, and junk that counts as true in the block mask."""
    width = np.int32 if causal else np.int64
    inputs = UnpagedInputs(long("masked", (150, 40), 40, options={"causal": causal}, index_dtype=width))
    keys = inputs.args[1].shape[1]
    ranges = scrambled(rng.integers(40, size=(2, 1, keys, entries)), width, rng)
    blocks = rng.choice(outside(1, width, rng), (2, 1, 1, 2))
    inputs.keywords["mask"] = dense_without_causal(ranges, causal, 40)
    inputs.keywords["seq_lens_k"][1] = keys + 1
    mask = rtc_attn.ColumnMask(device.put(ranges), causal=causal, block_mask=device.put(blocks))
    assert_only_these_are_nan(inputs, [1], *attend(device, inputs, mask=mask))


def slots_among_bad_ones(capacity, width, rng):
    """Each bad value once, and as many good slots, the last one among them. Also says which are good."""
    bad = outside(capacity, width, rng)
    slots = rng.permutation([*bad, capacity - 1, *rng.permutation(capacity - 1)[: len(bad) - 1]]).astype(width)
    return slots, (slots >= 0) & (slots < capacity)


@both_widths
def test_append_copy_and_gather_touch_only_good_slots(device, width, rng):
    caches = {name: random(rng, 5, 7, 2, 32) for name in ("k_cache", "v_cache")}
    (slots, good), (targets, lands) = (slots_among_bad_ones(35, width, rng) for _ in range(2))
    tokens = random(rng, 2, len(slots), 2, 32)
    appended = call(device, rtc_attn.append_kv, *tokens, **caches, slots=slots, written=caches)
    copied = call(device, rtc_attn.copy_kv, **caches, sources=slots, destinations=targets, written=caches)
    gathered = call(device, rtc_attn.gather_kv, **caches, slots=slots)
    for side, before in enumerate(map(by_slot, caches.values())):
        with_tokens, with_copies = before.copy(), before.copy()
        with_tokens[slots[good]], with_copies[targets[good & lands]] = tokens[side, good], before[slots[good & lands]]
        assert_same_bits(by_slot(appended[side]), with_tokens)
        assert_same_bits(by_slot(copied[side]), with_copies)
        assert_same_bits(gathered[side][good], before[slots[good]])
        assert (gathered[side][slots < 0] == 0).all()
        assert np.isnan(gathered[side][slots >= 35]).all()


@both_widths
@pytest.mark.parametrize("kv_format", ["fp8_e4m3", "flashmla_656", "flashmla_584", "ascend_656"])
def test_bad_slots_leave_an_mla_cache_and_its_scales_as_if_their_tokens_were_not_there(device, kv_format, width, rng):
    slots, good = slots_among_bad_ones(24, width, rng)
    is_packed, kv = kv_format != "fp8_e4m3", random(rng, len(slots), 512 if kv_format == "flashmla_584" else 576)
    arrays = {"kv_cache": np.full((6, 4, int(kv_format[-3:]) if is_packed else 576), 0xFF, np.uint8)}
    arrays |= {} if is_packed else {"k_scale": junk((6, 4, 1), np.float32)}
    keywords = {"kv_format": kv_format, "dynamic_scales": not is_packed, "written": arrays, **arrays}
    got = call(device, rtc_attn.append_mla_kv, kv, slots=slots, **keywords)
    expected = call(device, rtc_attn.append_mla_kv, kv[good], slots=slots[good], **keywords)
    for after, without, before in zip(got, expected, arrays.values(), strict=True):
        assert_same_bits(after, without)
        assert after.tobytes() != before.tobytes()


@both_widths
def test_the_prolog_stores_only_good_slots_and_gives_every_query(device, width, rng):
    tokens = 2 * len(outside(1, width, rng))
    a = prolog_cases.draw(0, tokens, hidden=64, q_rank=64, heads=2, latent_dim=64)
    cache, exact = Cache.of(a), prolog_cases.Exact(a)
    cache.slots, _ = slots_among_bad_ones(len(by_slot(cache.arrays)), width, rng)
    prolog_cases.assert_queries(exact, *cache.run(device, a))
    cache.assert_holds(exact)


@both_widths
def test_cache_slots_gives_minus_one_for_all_that_it_cannot_find(device, width, rng):
    table, seq_lens = (scrambled(rng.integers(12, size=shape), width, rng) for shape in ((90, 3), 90))

    def slot(b, position):
        page = int(table[b, position // 4]) if 0 <= position < 12 else -1
        return page * 4 + position % 4 if 0 <= page < 2**31 else -1

    (slots,) = call(device, rtc_attn.cache_slots, table, seq_lens, block_size=4, num_tokens=180)
    assert slots.tolist() == [slot(b, int(length) - back) for b, length in enumerate(seq_lens) for back in (2, 1)]

    given = {"block_table": table, "seq_lens": seq_lens, "cu_seqlens_q": np.arange(91) * 2}
    possible = {slot(b, position) for b in range(90) for position in range(-1, 12)}
    for arguments in rounds_of_junk(given, width, rng):
        arguments["block_table"] = table
        assert set(call(device, rtc_attn.cache_slots, **arguments, block_size=4, num_tokens=180)[0]) <= possible


@both_widths
@pytest.mark.parametrize("name", ["positions", "starts"])
def test_each_bad_position_spoils_the_rotated_channels_of_its_own_token_alone(device, name, width, rng):
    (starts, _), (cos, sin) = slots_among_bad_ones(12, width, rng), plain_rope.tables(12, 16)
    x, positions = random(rng, len(starts), 2, 2, 32), starts.astype(object)[:, None] + [0, name == "starts"]
    given = starts if name == "starts" else positions.astype(width)
    out, _ = call(device, rtc_attn.apply_rope, x, cos, sin, **{name: given}, out=junk(x.shape, BF16), written=["out"])
    good = (positions >= 0) & (positions < 12)
    plain_rope.assert_rounded_once(out[good], plain_rope.rotate(x[good], cos, sin, positions[good].astype(int), False))
    assert np.isnan(out[~good][..., :16]).all()
    assert_same_bits(out[..., 16:], x[..., 16:])


@both_widths
def test_block_attention_writes_nothing_for_each_bad_length_or_page(device, width, rng):
    lengths = np.append(outside(block_cases.ROW_SLOTS + 1, width, rng), [1, 4])  # those two are short of the prefix
    layer = block_cases.Layer(device, 2 * len(lengths), prefix=2)
    pages, counts = outside(layer.table.size, width, rng), (3,) * len(layer.table)
    seq_lens, table, qkv = layer.lengths(counts).astype(width), layer.table.astype(width), layer.draw(sum(counts))
    seq_lens[2 : 2 + len(lengths)], table[-len(pages) :, 0] = lengths, pages
    out = layer.call(qkv, counts, seq_lens=seq_lens, block_table=table)
    assert np.isnan(out[6:]).all()
    layer.check(out[:6], qkv[:6], (3, 3) + (0,) * (len(counts) - 2))


@both_widths
def test_flashmlas_metadata_clamps_its_lengths(device, width, rng):
    lengths = scrambled(rng.integers(5000, size=70), width, rng)
    got, expected = (call(device, get_mla_metadata, x, 16, 1) for x in (lengths, lengths.clip(1, 2**30 - 1)))
    assert_same_results(got, expected)


def rope_call(rng):
    x, (cos, sin) = random(rng, 20, 2, 32), plain_rope.tables(12, 16)
    given = {"x": x, "cos": cos, "sin": sin, "starts": np.arange(4), "cu_seqlens": np.array([0, 5, 5, 12, 19])}
    return rtc_attn.apply_rope, given | {"out": x}, ["out"]


def flash_step_call(paged):
    def make(rng):
        arrays = {"rows": (1, 4, 2), "padding": (3, 0, 0), "rotary_starts": (2, 40, 7), "options": {"causal": True}}
        step = flash_cases.Step("junk", q_len=(20, 1, 0), new=(18, 0, 2), rotary=32, **arrays)
        given = flash_cases.StepInputs(replace(step, paged=paged, lengths=30)).given
        return flash_attn_with_kvcache, given | {"cache_seqlens": np.array([30, 5, 9])}, ["k_cache", "v_cache"]

    return make


def flash_varlen_call(rng):
    q, (k, v) = random(rng, 40, flash_cases.HEADS, 64), random(rng, 2, 90, flash_cases.KV_HEADS, 64)
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": np.array([0, 1, 30, 40]), "cu_seqlens_k": np.array([0, 9, 50, 90])}
    used = {"seqused_q": np.array([1, 20, 10]), "seqused_k": np.array([9, 30, 33])}
    return flash_attn_varlen_func, given | used | {"max_seqlen_q": 29, "max_seqlen_k": 41}, []


def flash_mla_call(rng):
    pool, extra = (flash_mla_cases.Pool(576, size, (3, 1, 40), (40, 9, 33)) for size in (5, 2))
    given = {"q": random(rng, 3, 1, 5, 576), "k_cache": pool.cache, "block_table": None, "cache_seqlens": None}
    given |= {"head_dim_v": 512, "tile_scheduler_metadata": None, "is_fp8_kvcache": True, "indices": pool.indices}
    given |= {"topk_length": pool.lengths, "extra_k_cache": extra.cache, "extra_topk_length": extra.lengths}
    return flash_mla_with_kvcache, given | {"extra_indices_in_kvcache": extra.indices}, []


def npu_pages_call(rng):
    given = npu_arguments(0, 0, (10,))[0] | {"cache_mode": "PA_BLK_NZ"}
    given |= {"cache_index": np.array([3, 1, 7, 0]), "actual_seq_len": np.array([5, 5, 6, 10])}
    return npu_mla_prolog_v3, given, ["kv_cache", "kr_cache"]


OTHER_CALLS = {
    "apply_rope": rope_call,
    "flash_attn_with_kvcache": flash_step_call(paged=False),
    "flash_attn_with_kvcache, paged": flash_step_call(paged=True),
    "flash_attn_varlen_func": flash_varlen_call,
    "flash_mla_with_kvcache": flash_mla_call,
    "npu_mla_prolog_v3": npu_pages_call,
}


@both_widths
@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_stay_inside_their_arrays_whatever_those_hold(device, name, width, rng):
    function, given, written = OTHER_CALLS[name](rng)
    before = call(device, function, **given, written=written)
    for arguments in rounds_of_junk(given, width, rng):
        call(device, function, **arguments, written=written)
    assert_same_results(call(device, function, **given, written=written), before)
