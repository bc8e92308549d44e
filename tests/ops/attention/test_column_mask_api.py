"""`ColumnMask` itself: its constructors, dense form, picture and errors."""

import pickle
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from rtc_attn import ColumnMask, attention
from rtc_attn.ops.attention.mask_picture import GAP, HIDDEN, VISIBLE, visible_fractions
from tests.support import oracle
from tests.support.arrays import int_zeros, zeros
from tests.support.backends import Emulated, Torch
from tests.support.column_masks import FORMS, dense_mask, random_blocks, random_ranges
from tests.support.flash_cases import qkv
from tests.support.internals import arrays_beside, ranges_on_host
from tests.support.oracle import BF16, assert_attends


def assert_shows(mask, *rules):
    """A rule for each sequence, which tells whether query i sees key j."""
    dense, tokens = mask.to_dense(), range(mask.ranges.shape[2])
    assert (dense.dtype, mask.ranges.dtype) == (bool, np.int32)
    np.testing.assert_array_equal(dense, [[[[rule(i, j) for j in tokens] for i in tokens]] for rule in rules])


def test_documents():
    a, b = "aaabccccc", "xxxxxxxyy"
    assert_shows(ColumnMask.documents([3, 1, 0, 5]), lambda i, j: a[i] == a[j])
    assert_shows(ColumnMask.documents([[3, 1, 5], [7, 2]]), lambda i, j: a[i] == a[j], lambda i, j: b[i] == b[j])
    assert_shows(
        ColumnMask.causal_documents([(3, 1, 5), np.array([7, 2], np.uint8)]),
        lambda i, j: a[i] == a[j] and j <= i,
        lambda i, j: b[i] == b[j] and j <= i,
    )


def test_prefix_lm():
    def rule(tokens):
        """Capitals are a document's prefix."""
        return lambda i, j: tokens[i].lower() == tokens[j].lower() and (j <= i or tokens[j].isupper())

    assert_shows(ColumnMask.prefix_lm(7, 3), rule("AAAaaaa"))
    assert_shows(ColumnMask.prefix_lm([4, 2, 3], [2, 0, 3]), rule("AAaabbCCC"))
    assert_shows(ColumnMask.prefix_lm([[2, 4], [6]], [[1, 3], [2]]), rule("AaBBBb"), rule("AAaaaa"))


def test_shared_question():
    def rule(parts, groups="." * 9):
        return lambda i, j: j <= i and groups[i] == groups[j] and parts[j] in ("?", parts[i])

    assert_shows(ColumnMask.shared_question([3, 2, 1, 3]), rule("???aabccc"))
    assert_shows(ColumnMask.shared_question([[2, 2, 2], [0, 3, 3], [6]]), *map(rule, ("??aabb", "aaabbb", "??????")))
    assert_shows(ColumnMask.shared_question([[[2, 1, 2], [], [1, 2, 1]]]), rule("??abb?aab", "111112222"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "left", "right"), [(2, 3, 1), (0, 0, 0), (3, None, 2), (1, 2, -1), (12, 1, 1)])
def test_global_window(count, left, right, causal):
    def rule(i, j):
        is_near = (left is None or j >= i - left) and (right == -1 or j <= i + right)
        return (is_near or i < count or j < count) and not (causal and j > i)

    assert_shows(ColumnMask.global_window(12, count, (left, right), causal), rule)


def test_lengths_may_be_arrays_of_any_library():
    lengths = np.array([[3, 4], [6, 1]])
    for given in (lengths, Torch("cpu").put(lengths), Emulated("sm_80").put(lengths), list(Torch("cpu").put(lengths))):
        oracle.assert_same_bits(ColumnMask.documents(given).ranges, ColumnMask.documents(lengths.tolist()).ranges)


@pytest.mark.parametrize(("causal", "width"), FORMS)
@pytest.mark.parametrize("q_len", [None, 0, 70, 300])
def test_the_dense_form_follows_the_table(causal, width, q_len, monkeypatch):
    monkeypatch.setattr("rtc_attn.ops.attention.column_mask.MAX_SCORES", 50_000)
    rows = 200 if q_len is None else q_len
    ranges = random_ranges(2, 3, rows, 200, width)
    for blocks in (None, random_blocks(ranges, rows)):
        dense = ColumnMask(ranges, causal, blocks).to_dense(q_len)
        np.testing.assert_array_equal(dense, dense_mask(ranges, causal, rows, blocks), strict=True)


def test_a_mask_on_a_device_is_used_in_place_and_shows_the_same(device):
    ranges = random_ranges(1, 1, 150, 150, 2)[0, 0]
    blocks = np.array([[True, False], [True, True]])
    on_host, on_device = ColumnMask(ranges, True, blocks), device.put(ranges)
    mask = ColumnMask(on_device, True, device.put(blocks))
    assert mask.ranges is on_device
    np.testing.assert_array_equal(mask.to_dense(), on_host.to_dense(), strict=True)
    assert mask._repr_png_() == on_host._repr_png_()
    assert repr(mask) == "<ColumnMask sequences=1, heads=1, keys=150, width=2, causal=True, block_mask=[2, 2]>"


def test_the_dense_form_is_what_attention_applies(unemulated):
    arrays, mask = qkv((2, 40), (2, 40)), ColumnMask.prefix_lm([[30, 10], [40]], [[5, 10], [17]])
    out = unemulated.call(attention, *arrays, mask=mask)
    for b, visible in enumerate(mask.to_dense()):
        assert_attends(out[b], *(x[b] for x in arrays), BF16, causal=False, mask=visible.repeat(8, 0))


def pixels_of(png):
    assert png.startswith(b"\x89PNG\r\n\x1a\n")
    chunks, at = {}, 8
    while at < len(png):
        end = at + 8 + int.from_bytes(png[at : at + 4], "big")
        assert int.from_bytes(png[end : end + 4], "big") == zlib.crc32(png[at + 4 : end])
        chunks[png[at + 4 : at + 8]], at = png[at + 8 : end], end + 4
    assert list(chunks) == [b"IHDR", b"IDAT", b"IEND"]
    width, height = struct.unpack(">II", chunks[b"IHDR"][:8])
    return np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, -1)[:, 1:].reshape(-1, width, 3)


def test_the_picture_has_a_panel_for_each_of_the_first_sequences():
    mask = ColumnMask.causal_documents([[n, 16 - n] for n in range(1, 7)])
    pixels = pixels_of(mask._repr_png_())
    assert pixels.shape == (256, 4 * 256 + 3 * GAP, 3)
    for b, (visible,) in enumerate(mask.to_dense()[:4]):
        panel = pixels[:, b * (256 + GAP) :][::16, :256:16]
        np.testing.assert_array_equal(panel, np.where(visible[..., None], VISIBLE, HIDDEN))


@pytest.mark.parametrize(("causal", "width"), FORMS)
@pytest.mark.parametrize(("q_len", "keys", "step"), [(300, 270, 16), (256, 384, 128)])
def test_a_cell_counts_its_visible_pairs(causal, width, q_len, keys, step):
    ranges = random_ranges(1, 2, q_len, keys, width)
    blocks = random_blocks(ranges, q_len)
    dense = dense_mask(ranges, causal, q_len, blocks)[0, 1]
    means = [[dense[i : i + step, j : j + step].mean() for j in range(0, keys, step)] for i in range(0, q_len, step)]
    fractions = visible_fractions(ranges_on_host(ColumnMask(ranges, causal, blocks)), (0, 1), causal, q_len, keys, step)
    np.testing.assert_allclose(fractions, means, rtol=1e-15)


def test_a_million_tokens_take_little_memory_and_thin_lines_still_show():
    mask = ColumnMask.global_window(2**20, 1, (0, 0))
    tracemalloc.start()
    png, (_, peak) = mask._repr_png_(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    i, j = np.ogrid[:256, :256]
    np.testing.assert_array_equal((pixels_of(png) != HIDDEN).all(-1), (i == j) | (i == 0) | (j == 0))
    assert peak < 8 << 20


def test_the_block_mask_shapes_the_picture_and_nothing_has_none():
    mask = ColumnMask(np.full((2**16, 1), 2**16), block_mask=np.tri(256, 512, dtype=bool))
    np.testing.assert_array_equal((pixels_of(mask._repr_png_()) != HIDDEN).all(-1), np.tri(128, 256))
    assert ColumnMask.documents([])._repr_png_() is None


def test_a_numpy_mask_is_copied_and_goes_to_a_device_once(monkeypatch):
    ranges, first, second = random_ranges(1, 1, 9, 9, 2), Emulated("sm_80"), Emulated("gfx942")
    mask, arrays = ColumnMask(ranges), [first.put(x) for x in qkv((1, 9), (1, 9))]
    ranges += 1
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"mask\.ranges is not on the GPU yet"):
        patch.setattr(first.gpu, "capturing", True)
        attention(*arrays, mask=mask)
    (copy,) = arrays_beside(mask, arrays[0]).values()
    np.testing.assert_array_equal(first.get(copy), ranges - 1)
    monkeypatch.setattr(first.gpu, "capturing", True)
    assert arrays_beside(mask, arrays[0])["mask.ranges"] is copy
    assert arrays_beside(mask, second.put(ranges))["mask.ranges"].device == second.gpu.index


def test_a_mask_pickles_without_its_copies():
    ranges = random_ranges(2, 1, 200, 200, 2)
    mask = ColumnMask(ranges, True, random_blocks(ranges, 200))
    before = pickle.dumps(mask)
    arrays_beside(mask, Emulated("sm_80").put(ranges))
    assert pickle.dumps(mask) == before
    again = pickle.loads(before)
    np.testing.assert_array_equal(again.to_dense(), mask.to_dense())
    assert not again.ranges.flags.writeable


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (ColumnMask, [int_zeros(9)], ValueError, r"mask.ranges has the shape \[9\]; it needs \[Sk, W\] or"),
        (ColumnMask, [int_zeros(9, 3)], ValueError, "mask.ranges has 3 entries for each key"),
        (ColumnMask, [zeros(9, 2, dtype="f4")], TypeError, "mask.ranges has the dtype fp32; it needs int32 or int64"),
        (ColumnMask, [[[1], [1, 2]]], ValueError, "mask.ranges is a list that is not a rectangle"),
        (ColumnMask, [None], TypeError, "mask.ranges is a NoneType"),
        (ColumnMask, [int_zeros(9, 2), "yes"], TypeError, "causal is 'yes'"),
        (ColumnMask, [int_zeros(9, 2), False, int_zeros(1, 2)], ValueError, "mask.block_mask has the shape"),
        (
            ColumnMask,
            [int_zeros(9, 2), False, zeros(1, 1, dtype="f4")],
            TypeError,
            "mask.block_mask has the dtype fp32",
        ),
        (
            ColumnMask(int_zeros(9, 2), False, int_zeros(2, 1)).to_dense,
            [],
            ValueError,
            "q_len is 9; .* the 2 rows of mask.bl",
        ),
        (ColumnMask(int_zeros(9, 2)).to_dense, [-1], ValueError, "q_len is -1"),
        (ColumnMask.documents, [[3, -1]], ValueError, "lengths has the length -1"),
        (ColumnMask.documents, [[3, 1.5]], TypeError, "lengths holds float64"),
        (ColumnMask.documents, [None], TypeError, "lengths holds object"),
        (ColumnMask.documents, [[3, [1]]], ValueError, "lengths mixes numbers and lists"),
        (ColumnMask.documents, [[[[3]]]], ValueError, r"lengths\[0\] has the shape \[1, 1\]"),
        (ColumnMask.documents, [int_zeros(0, 3)], ValueError, "lengths has no sequences"),
        (ColumnMask.documents, [[2**29] * 4], ValueError, "lengths adds up to 2147483648; the limit"),
        (ColumnMask.causal_documents, [[[3, 4], [8]]], ValueError, r"lengths\[1\] adds up to 8 and lengths\[0\] to 7"),
        (ColumnMask.prefix_lm, [[3, 4], 2], ValueError, r"prefix_lengths has \[1\] entries .* \[2\]"),
        (ColumnMask.prefix_lm, [[3, 4], [1, 5]], ValueError, "prefix_lengths has 5 for a document of 4 tokens"),
        (ColumnMask.shared_question, [[[[3, 1], [2, -2]]]], ValueError, r"lengths\[0\]\[1\] has the length -2"),
        (ColumnMask.global_window, [9, 10, (1, 1)], ValueError, "global_tokens is 10; .* at most the length, 9"),
        (ColumnMask.global_window, [9, 1, 4], TypeError, "window is 4; it needs a pair"),
        (ColumnMask.global_window, [2**30, 1, (1, 1)], ValueError, "length is 1073741824; the limit"),
    ],
)
def test_a_bad_mask_is_refused_by_name(make, arguments, error, message):
    with pytest.raises(error, match=message):
        make(*arguments)


@pytest.mark.parametrize(
    ("shape", "blocks", "keywords", "message"),
    [
        ((3, 1, 30, 2), None, {}, "mask.ranges has 3 sequences; it needs 1 or 2"),
        ((2, 4, 30, 2), None, {}, "mask.ranges has 4 heads; it needs 1, 2 or 8"),
        ((20, 2), None, {}, "mask.ranges has 20 keys; it needs 30"),
        ((30, 2), int_zeros(2, 1), {}, r"mask.block_mask has the shape \[1, 1, 2, 1\]; it needs \[1, 1, 1, 1\]"),
        ((30, 2), None, {"tree_mask": np.tri(20, dtype=bool)}, "mask.ranges was given with tree_mask"),
        ((30, 2), None, {"cu_seqlens_q": [0, 20], "cu_seqlens_k": [0, 30]}, "mask.ranges was given with cu_seqlens_q"),
    ],
)
def test_a_mask_that_does_not_fit_its_call_is_refused_by_name(backend, shape, blocks, keywords, message):
    arrays = qkv((20,), (30,)) if "cu_seqlens_q" in keywords else qkv((2, 20), (2, 30))
    with pytest.raises(ValueError, match=message):
        backend.call(attention, *arrays, mask=ColumnMask(int_zeros(*shape), block_mask=blocks), **keywords)


@pytest.mark.parametrize("seed", range(4))
def test_a_dense_mask_comes_back_as_it_was(seed):
    ranges = np.sort(np.random.default_rng(seed).integers(0, 8, (2, 3, 40, 4)))
    dense = ColumnMask(ranges).to_dense(7)
    np.testing.assert_array_equal(ColumnMask.from_dense(dense).to_dense(7), dense)
    np.testing.assert_array_equal(ColumnMask.from_dense(dense[1, 2]).to_dense(7)[0, 0], dense[1, 2])


def test_a_dense_mask_with_one_row_serves_all_queries():
    padding = np.arange(5) < np.array([3, 5])[:, None, None, None]
    np.testing.assert_array_equal(ColumnMask.from_dense(padding).to_dense(6), np.broadcast_to(padding, (2, 1, 6, 5)))


def test_neighbouring_keys_of_a_dense_mask_hide_the_same_side_by_the_same_range():
    ranges = ColumnMask.from_dense(ColumnMask.documents([2, 2]).to_dense()).ranges[0, 0]
    assert ranges.clip(max=4).tolist() == [[0, 0, 2, 4], [0, 0, 2, 4], [0, 2, 0, 0], [0, 2, 0, 0]]


def test_a_dense_mask_that_ranges_cannot_describe_is_refused_with_its_column():
    dense = np.ones((6, 5), bool)
    dense[::2, 3] = False
    with pytest.raises(ValueError, match=r"column 3 of mask, in sequence 0 and head 0, hides 3 separate ranges"):
        ColumnMask.from_dense(dense)
    with pytest.raises(TypeError, match="mask has the dtype fp64"):
        ColumnMask.from_dense(dense * 1.0)
