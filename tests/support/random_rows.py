"""Random calls of the operations on rows. Their kernels take everything at run time, so the seed chooses it all."""

import ml_dtypes
import numpy as np

import rtc_attn
from tests.support import oracle, packed_rows, plain_rope
from tests.support.append_cases import dynamic_scale
from tests.support.arrays import junk, starts_of
from tests.support.oracle import BF16, E4M3, FP8_TYPES, FP16, FP32, INT8, UINT8, assert_same_bits, assert_same_results
from tests.support.rounding import real, to_bytes

FLOATS = (BF16, FP16, FP32)
EIGHT_BITS = {**FP8_TYPES, "int8": INT8, "uint8_offset": UINT8}


def _stored(x, dtype):
    return np.asarray(to_bytes(x, dtype) if dtype == UINT8 else oracle.rounded(x, dtype))


def _largest(dtype):
    return 127 if dtype in (INT8, UINT8) else float(ml_dtypes.finfo(dtype).max)


def _width(draw):
    return draw.pick(64, 128, 8 * draw.size(1, 64), draw.size(1, 300))


class Pages:
    """A cache's shape and type. The tests hold its arrays as [slots, heads, width], and `laid` gives a call's form."""

    def __init__(self, draw, layouts=("NHD", "HND"), most_heads=5):
        self.draw, self.layout = draw, draw.pick(*layouts)
        self.shape = draw.size(1, 12), draw.pick(1, 3, 16, draw.size(1, 70)), draw.between(1, most_heads)
        self.capacity, self.heads = self.shape[0] * self.shape[1], self.shape[2]
        name = draw.pick(None, None, None, *EIGHT_BITS)
        self.dtype = EIGHT_BITS[name] if name else draw.pick(BF16, FP16)
        self.kv_format = name if self.dtype == UINT8 or (name in FP8_TYPES and draw.chance(0.3)) else None
        draw.note(pages=self.shape, layout=self.layout, dtype=self.dtype, kv_format=self.kv_format)

    def laid(self, x):
        return self._swapped(x.reshape(*self.shape, -1)).view(UINT8 if self.kv_format and x.itemsize == 1 else x.dtype)

    def _swapped(self, x):
        return x.swapaxes(1, 2) if self.layout == "HND" else x

    def bits(self, width, dtype=None):
        return self.draw.bits((self.capacity, self.heads, width), dtype or self.dtype)

    def slots(self, count=None):
        """No two are alike, but for the negative ones."""
        count = self.draw.size(0, min(self.capacity, 200)) if count is None else count
        slots = self.draw.rng.permutation(self.capacity)[:count]
        return np.where(self.draw.rng.random(count) < 0.15, -1 - slots, slots).astype(self.draw.index_dtype())

    def scale(self, channels=1):
        """As a call takes it, and for each slot."""
        draw = self.draw
        shape = draw.pick(None, (), (1,), (self.heads,), (*draw.narrowed(self.shape), 1), (1, 1, 1, channels))
        scale = np.asarray(draw.rng.uniform(0.02, 0.1, shape) if shape is not None else 1, FP32)
        stretched = np.broadcast_to(scale[:, None] if scale.ndim == 1 else scale, (*self.shape, channels))
        if shape is None:
            given = 1.0 if self.dtype == INT8 or self.kv_format == "uint8_offset" else None  # integers need one
        else:
            given = float(scale) if shape == () else scale
        return self._swapped(given) if scale.ndim == 4 else given, stretched.reshape(self.capacity, self.heads, -1)

    def assert_written(self, got, before, slots, rows):
        expected = before.copy()
        expected[slots[slots >= 0]] = rows[slots >= 0]
        assert_same_bits(got, self.laid(expected))


def _at(per_slot, slots):
    return per_slot[np.maximum(slots, 0)]


def append_kv(backend, draw):
    pages = Pages(draw)
    slots, is_dynamic = pages.slots(), pages.dtype.itemsize == 1 and draw.chance(0.3)
    given, writes = {"layout": pages.layout, "kv_format": pages.kv_format, "dynamic_scales": is_dynamic}, {}
    for side in "kv":
        before = pages.bits(_width(draw))
        shape, cache, scale = (len(slots), *before.shape[1:]), f"{side}_cache", f"{side}_scale"
        given[side], given[cache] = draw.normal(shape, draw.pick(*FLOATS), 3), pages.laid(before)
        values = given[side].astype(FP32)
        if is_dynamic:
            divisor, old_scales = dynamic_scale(values, _largest(pages.dtype)), pages.bits(1, FP32)
            given[scale], writes[scale] = pages.laid(old_scales), (old_scales, slots, divisor)
        elif not pages.kv_format and draw.chance(0.2):
            given[side] = draw.bits(shape, pages.dtype)
            writes[cache] = before, slots, given[side]
            continue
        else:
            given[scale], per_slot = pages.scale()
            divisor = _at(per_slot, slots)
        writes[cache] = before, slots, _stored(values / divisor, pages.dtype)
    draw.note(slots=slots, **given)

    placed = {name: backend.put(x) for name, x in given.items()}
    rtc_attn.append_kv(**placed, slots=slots.tolist() if draw.chance(0.1) else backend.put(slots))
    for name, write in writes.items():
        pages.assert_written(backend.get(placed[name]), *write)


def append_mla_kv(backend, draw):
    pages = Pages(draw, ["NHD"], most_heads=2)
    v_dim, rope_dim, slots = 16 * draw.size(1, 32), 16 * draw.size(1, 8), pages.slots()
    is_pair, parts = draw.chance(), (slice(v_dim), slice(v_dim, None))
    dtypes = pages.dtype, draw.pick(pages.dtype, BF16) if is_pair and pages.dtype.itemsize == 1 else pages.dtype
    before = [pages.bits(width, dtype) for width, dtype in zip((v_dim, rope_dim), dtypes, strict=True)]
    kv = draw.normal((len(slots), pages.heads, v_dim + rope_dim), draw.pick(*FLOATS), 3)
    values, is_dynamic = [kv[..., part].astype(FP32) for part in parts], pages.dtype.itemsize == 1 and draw.chance(0.3)
    if is_dynamic:
        old_scales = pages.bits(1, FP32)
        found = np.maximum(*(dynamic_scale(x, _largest(dtype)) for x, dtype in zip(values, dtypes, strict=True)))
        k_scale, divisors = pages.laid(old_scales), (found, found)
    elif draw.chance():
        k_scale, per_slot = zip(pages.scale(v_dim), pages.scale(rope_dim), strict=True)
        divisors = [_at(scale, slots) for scale in per_slot]
    else:
        k_scale, per_slot = pages.scale(v_dim + rope_dim)
        divisors = [_at(per_slot, slots)[..., part] for part in parts]

    tokens = tuple(kv[..., part] for part in parts) if draw.chance() else kv
    cache = tuple(map(pages.laid, before)) if is_pair else pages.laid(np.concatenate(before, axis=-1))
    draw.note(kv=tokens, cache=cache, slots=slots, k_scale=k_scale, is_dynamic=is_dynamic)
    tokens, cache, placed_slots, k_scale = backend.put((tokens, cache, slots, k_scale))
    keywords = {"v_dim": v_dim, "k_scale": k_scale, "kv_format": pages.kv_format, "dynamic_scales": is_dynamic}
    rtc_attn.append_mla_kv(tokens, cache, placed_slots, **keywords)

    got = map(backend.get, cache) if is_pair else np.split(backend.get(cache), [v_dim], axis=-1)
    for part, old, x, divisor in zip(got, before, values, divisors, strict=True):
        pages.assert_written(part, old, slots, _stored(x / divisor, old.dtype))
    if is_dynamic:
        pages.assert_written(backend.get(k_scale), old_scales, slots, found)


def append_packed_rows(backend, draw):
    kv_format, dtype = draw.pick(*packed_rows.ROW_BYTES), draw.pick(UINT8, INT8, E4M3)
    pages = Pages(draw, ["NHD"], most_heads=1 if kv_format == "flashmla_584" else 2)
    slots, width = pages.slots(draw.size(0, min(pages.capacity, 40))), packed_rows.LATENT_DIMS[kv_format] + 64
    magnitudes = np.repeat(4 ** draw.rng.uniform(-6, 4, (len(slots), pages.heads, width // 64)), 64, axis=-1)
    kv = draw.normal(magnitudes.shape, draw.pick(*FLOATS), magnitudes)
    expected = draw.bits((*pages.shape, packed_rows.ROW_BYTES[kv_format]), dtype)
    clipping = draw.some(0.5, clip_ratio=0.75) if (kv_format, dtype) == ("ascend_656", INT8) else {}
    tokens = (kv[..., :-64], kv[..., -64:]) if draw.chance() else kv
    draw.note(kv=tokens, cache=expected, kv_format=kv_format, slots=slots, **clipping)

    cache = backend.put(expected, "pages" if kv_format == "flashmla_584" else "rows")
    rtc_attn.append_mla_kv(backend.put(tokens), cache, backend.put(slots), kv_format=kv_format, **clipping)
    for token, head in np.ndindex(kv.shape[:2]):
        if slots[token] >= 0:
            packed_rows.store(expected, slots[token], head, kv[token, head], kv_format, **clipping)
    assert_same_bits(backend.get(cache), expected)


def copy_kv(backend, draw):
    pages = Pages(draw)
    before = {name: pages.bits(_width(draw)) for name in ("k_cache", "v_cache")}
    if draw.chance(0.4):
        before |= {name: pages.bits(1, FP32) for name in ("k_scale", "v_scale")}
    destinations = pages.slots()
    sources = draw.rng.integers(-1, pages.capacity, len(destinations)).astype(draw.index_dtype())
    draw.note(sources=sources, destinations=destinations, **before)
    placed = {name: backend.put(pages.laid(x)) for name, x in before.items()}
    slots = {"sources": backend.put(sources), "destinations": backend.put(destinations)}
    may_be_nvfp4 = before["k_cache"].shape[-1] % 36 == 0
    rtc_attn.copy_kv(**placed, **slots, layout=pages.layout, kv_format=pages.kv_format if may_be_nvfp4 else None)
    for name, old in before.items():
        pages.assert_written(backend.get(placed[name]), old, np.where(sources < 0, -1, destinations), _at(old, sources))


def gather_kv(backend, draw):
    pages, out_dtype = Pages(draw), draw.pick(None, *FLOATS)
    slots = draw.rng.integers(-2, pages.capacity, draw.size(0, 200)).astype(draw.index_dtype())
    given, expected = {"layout": pages.layout, "kv_format": pages.kv_format, "out_dtype": out_dtype}, []
    for side in "kv":
        cache = _stored(draw.normal((pages.capacity, pages.heads, _width(draw)), FP32, 40), pages.dtype)
        given[f"{side}_cache"], (given[f"{side}_scale"], per_slot) = pages.laid(cache), pages.scale()
        tokens = np.where(slots[:, None, None] < 0, 0, _at(real(cache).astype(FP32) * per_slot, slots))
        expected.append(tokens.astype(out_dtype or (pages.dtype if pages.dtype.itemsize > 1 else BF16)))
    draw.note(slots=slots, **given)
    assert_same_results(backend.call(rtc_attn.gather_kv, slots=slots, **given), expected)


def cache_slots(backend, draw):
    sequences, block_size, is_packed = draw.size(1, 200), draw.size(1, 300), draw.chance()
    table = draw.rng.integers(-1, 40, (sequences, draw.size(1, 9))).astype(draw.index_dtype())
    counts = draw.rng.integers(0, 7, sequences) if is_packed else np.full(sequences, draw.between(1, 5))
    lengths = draw.rng.integers(0, table.shape[1] * block_size + 9, sequences).astype(draw.index_dtype())
    expected = []
    for row, length, count in zip(table.tolist(), lengths.tolist(), counts.tolist(), strict=True):
        for entry, offset in (divmod(position, block_size) for position in range(length - count, length)):
            expected.append(row[entry] * block_size + offset if 0 <= entry < len(row) and row[entry] >= 0 else -1)
    expected += [-1] * draw.between(0, 3 * is_packed)
    starts = starts_of(counts) if is_packed else None
    given = {"block_size": block_size, "num_tokens": len(expected), "cu_seqlens_q": starts}
    draw.note(table=table, **given)
    assert_same_bits(backend.call(rtc_attn.cache_slots, table, lengths, **given), np.array(expected, np.int64))


def _draw_positions(draw, rows):
    """The keywords, and the position of each token."""
    way, sequences, tokens = draw.pick("positions", "starts", "cu_seqlens", None), draw.size(1, 6), draw.size(1, 50)
    starts = draw.rng.integers(0, rows - tokens, sequences).astype(draw.index_dtype())
    if way == "positions":
        shape = draw.pick((sequences, tokens), (tokens,))
        given = draw.rng.integers(0, rows, draw.pick(shape, draw.narrowed(shape))).astype(draw.index_dtype())
        return {"positions": given}, np.broadcast_to(given, shape)
    keywords = {"starts": starts} if way == "starts" or (way and draw.chance()) else {}
    positions = np.arange(tokens) + starts[:, None] * bool(keywords)
    if way != "cu_seqlens":
        return keywords, positions
    counts = draw.rng.integers(0, tokens + 1, sequences)
    return keywords | {"cu_seqlens": starts_of(counts)}, positions[np.arange(tokens) < counts[:, None]]


def apply_rope(backend, draw):
    head_dim, interleaved, out_is = max(_width(draw), 2), draw.chance(), draw.pick("new", "given", "x")
    width = draw.pick(head_dim // 2, max(head_dim // 4, 1), draw.between(1, head_dim // 2)) * 2
    cos, sin = plain_rope.tables(100, width, draw.pick(FP32, FP32, BF16, FP16, np.float64))
    keywords, positions = _draw_positions(draw, len(cos))
    for table in (cos, sin):
        table[np.setdiff1d(np.arange(len(cos)), positions)] = np.nan
    x = draw.normal((*positions.shape, draw.size(1, 12), head_dim), draw.pick(BF16, *FLOATS, E4M3))
    draw.note(x=x, cos=cos, interleaved=interleaved, out_is=out_is, **keywords)

    placed = backend.put(x)
    keywords["out"] = {"new": None, "given": junk(x.shape, x.dtype), "x": placed}[out_is]
    out = backend.call(rtc_attn.apply_rope, placed, cos, sin, interleaved=interleaved, **keywords)
    plain_rope.assert_rounded_once(out, plain_rope.rotate(x, cos, sin, positions, interleaved))
    assert_same_bits(out[..., width:], x[..., width:])


def merge_states(backend, draw):
    """Some states are empty and hold NaN, and so are all states of some rows."""
    shape = (draw.size(1, 20), draw.between(8, 20), *(draw.between(1, 4) for _ in range(draw.between(0, 2))))
    lses, outs = draw.normal(shape, FP32, draw.pick(1, 3)), draw.normal((*shape, _width(draw)), draw.pick(BF16, FP16))
    is_empty = draw.rng.random(shape) < draw.pick(0, 0.3)
    lses[is_empty], outs[is_empty] = -np.inf, np.nan
    given = [[*map(backend.put, x)] if draw.chance() else backend.put(x) for x in (outs, lses)]
    draw.note(outs=outs, forms=tuple(type(x).__name__ for x in given))
    out, lse = map(backend.get, rtc_attn.merge_states(*given))

    exact_lse = np.logaddexp.reduce(lses.astype(np.float64))
    weights = np.exp(lses - np.where(is_empty.all(axis=0), 0, exact_lse))
    exact = (weights[..., None] * np.where(is_empty[..., None], 0, real(outs))).sum(axis=0)
    assert out.dtype == outs.dtype
    oracle.assert_as_good_as_plain(out, exact, exact.astype(outs.dtype))
    oracle.assert_lse_close(lse, exact_lse)


def quantize(backend, draw):
    """And back."""
    shape = [draw.between(1, 5) for _ in range(draw.between(0, 4))]
    shape.insert(draw.between(0, len(shape)), draw.pick(_width(draw), draw.size(1, 40_000 // int(np.prod(shape)))))
    x, name = draw.normal(shape, draw.pick(*FLOATS), draw.pick(0.01, 1, 300)), draw.pick(*EIGHT_BITS)
    values, dtype = x.astype(FP32), EIGHT_BITS[name]
    if draw.chance():
        axis = draw.pick(None, -1, tuple(axis for axis in range(x.ndim) if draw.chance()))
        top = np.abs(values).max(axis=axis, keepdims=True)
        keywords, scale = {"axis": axis}, dynamic_scale(top[..., None], _largest(dtype))[..., 0]
    else:
        scale = np.asarray(draw.rng.uniform(0.01, 2, draw.narrowed(shape)[draw.between(0, x.ndim) :]), FP32)
        keywords = {"scale": scale if scale.ndim else float(scale)}
    draw.note(x=x, dtype=name, **keywords)
    stored, got_scale = backend.call(rtc_attn.quantize, x, name, **keywords)
    assert_same_bits(np.asarray(got_scale, FP32), scale)
    assert_same_bits(stored, _stored(values / scale, dtype))

    out_dtype = draw.pick(*FLOATS)
    keywords = draw.pick({"out": junk(shape, out_dtype)}, {"out_dtype": out_dtype})
    back = backend.call(rtc_attn.dequantize, stored, got_scale, kv_format=name if dtype == UINT8 else None, **keywords)
    assert_same_bits(back, (real(stored).astype(FP32) * scale).astype(out_dtype))
