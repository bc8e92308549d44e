"""PagedKVCache, against a model that keeps each sequence's tokens in plain arrays."""

import contextlib
import copy
import re
from unittest import mock

import numpy as np
import pytest

from rtc_attn import PagedKVCache, append_kv, dequantize, paged_attention, quantize
from rtc_attn.paged_cache.pages import _common_pages
from rtc_attn.runtime.arrays import LIBRARIES
from rtc_attn.runtime.stream_order import StreamOrder
from tests.support import ROOT, emulator, oracle
from tests.support.arrays import by_slot
from tests.support.backends import Emulated, Torch, make_backend
from tests.support.internals import key_storage
from tests.support.oracle import BF16
from tests.support.streams import Stream

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 64, 16


class Checked:
    """Does everything to a cache and to the model."""

    def __init__(self, backend, pages=8, layers=1, dtype=None, v_dim=DIM, key_offset=0):
        self.backend, self.rng, self.dtype, self.v_dim = backend, np.random.default_rng(0), dtype, v_dim
        sizes = {"num_kv_heads": KV_HEADS, "head_dim": DIM, "v_dim": v_dim, "num_layers": layers}
        self.cache = PagedKVCache(pages, like=backend.put(self.normal(1)), dtype=dtype, **sizes)
        self.layers, self.key_offset = [{} for _ in range(layers)], key_offset

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(BF16)

    def tokens(self, layer, name):
        return self.layers[layer].get(name, np.zeros((0, KV_HEADS, DIM + self.v_dim)))

    def stored(self, x):
        return dequantize(*quantize(x, self.dtype, axis=-1)) if self.dtype else x

    def draw(self, names, counts, heads, width):
        """`counts` is a list for a packed array, a number for [B, S, H, D], or None for [B, H, D]."""
        if isinstance(counts, list):
            return self.normal(sum(counts), heads, width), np.cumsum(counts)[:-1], {"counts": counts}
        leading = (len(names),) if counts is None else (len(names), counts)
        return self.normal(*leading, heads, width), len(names), {}

    def append(self, names, counts=None, layer=0):
        kv, sections, packing = self.draw(names, counts, KV_HEADS, DIM + self.v_dim)
        k, v = kv[..., :DIM], kv[..., DIM:]
        k[..., :4] += BF16.type(self.key_offset * self.rng.normal() if self.key_offset else 0)
        self.cache.append(names, self.backend.put(k), self.backend.put(v), layer=layer, **packing)
        rows = np.concatenate([self.stored(k), self.stored(v)], -1).astype(float).reshape(-1, *kv.shape[-2:])
        for name, new in zip(names, np.split(rows, sections), strict=True):
            self.layers[layer][name] = np.concatenate([self.tokens(layer, name), new])
        for name, given in zip(names, np.split(k.reshape(-1, *k.shape[-2:]), sections), strict=True):
            if self.dtype and len(given):
                self.note_offsets(name, layer, given.astype(float))

    def note_offsets(self, name, layer, given):
        """A key that was stored less an offset must be within the rounding of half its size."""
        pages, *arrays = key_storage(self.cache, name, layer)
        length, (values, scales, offsets) = len(self.tokens(layer, name)), map(self.backend.get, arrays)
        values, scales = (by_slot(x[pages])[length - len(given) : length] for x in (values, scales))
        multiples = (scales.view(np.uint32) << 16).view(np.float32)
        has_offset = scales[..., 0] < 0
        with np.errstate(all="ignore"):  # in the other rows
            keys = (values.astype(float) * scales + multiples * offsets[pages[0]].astype(float))[has_offset]
        rounding = 1 / 250 if self.dtype == "int8" else 1 / 16
        assert (np.abs(keys - given[has_offset]).max(1) <= rounding / 2 * np.abs(given[has_offset]).max(1)).all()
        self.layers[layer][name][-len(given) :, :, :DIM][has_offset] = keys

    def attend(self, names, counts=None, layer=0, **keywords):
        q, sections, packing = self.draw(names, counts, HEADS, DIM)
        out, lse = self.backend.call(self.cache.attend, names, q, layer=layer, return_lse=True, **packing, **keywords)
        assert out.shape == (*q.shape[:-1], self.v_dim)
        queries = np.split(q.astype(float).reshape(-1, HEADS, DIM), sections)
        inputs = [(x, *np.split(self.tokens(layer, name), [DIM], -1)) for name, x in zip(names, queries, strict=True)]
        (exact, exact_lse), (plain, _) = (
            map(np.concatenate, zip(*(oracle.attend(*x, weights, **keywords) for x in inputs), strict=True))
            for weights in (None, BF16)
        )
        oracle.assert_as_good_as_plain(out.reshape(exact.shape), exact, plain.astype(BF16))
        oracle.assert_lse_close(lse.reshape(exact_lse.shape), exact_lse)

    def fork(self, parent, child, length=None):
        self.cache.fork(parent, child, length)
        for layer, sequences in enumerate(self.layers):
            sequences[child] = self.tokens(layer, parent)[:length]

    def truncate(self, name, length):
        self.cache.truncate(name, length)
        for layer, sequences in enumerate(self.layers):
            sequences[name] = self.tokens(layer, name)[:length]

    def free(self, name):
        self.cache.free(name)
        for sequences in self.layers:
            sequences.pop(name, None)

    def check(self):
        lengths = {name: max(len(s.get(name, ())) for s in self.layers) for layer in self.layers for name in layer}
        assert self.cache.lengths == lengths
        for layer in range(len(self.layers)):
            # For one query the causal rule hides nothing. Without it a layer may lag, though not be empty.
            names = [name for name in lengths if len(self.tokens(layer, name)) or not lengths[name]]
            if names:
                self.attend(names, layer=layer, causal=False)
            for name in lengths.keys() - names:
                with pytest.raises(ValueError, match=f"layer {layer} has 0 tokens"):
                    self.attend([name], layer=layer, causal=False)


def play(checked, steps):
    """Layers take their turns in any order, so forks also come in the middle of a step."""
    rng, pages, refusals = checked.rng, checked.cache.free_pages, 0
    for step in range(steps):
        known, action = list(checked.cache.lengths), rng.random()
        if action < 0.2 and known:
            checked.fork(known[rng.integers(len(known))], f"fork {step}")
        elif action < 0.4 and known:
            checked.free(known[rng.integers(len(known))])
        else:
            names = [name for name in known if rng.random() < 0.5] or [step]
            counts = [None, int(rng.integers(20)), rng.integers(0, 2 * PAGE, len(names)).tolist()][rng.integers(3)]
            try:
                checked.append(names, counts, layer=rng.integers(len(checked.layers)))
            except MemoryError:
                refusals += 1
        checked.check()
    assert refusals
    for name in checked.cache.lengths:
        checked.free(name)
    assert checked.cache.free_pages == pages


class Counted(Checked):
    """Also counts pages. Sequences share one if it was last written for all of them by the same append."""

    def __init__(self, backend, pages, **options):
        super().__init__(backend, pages, **options)
        self.pages, self.rows = pages, {}

    def append(self, names, counts=None, layer=0):
        starts = [len(self.tokens(layer, name)) for name in names]
        super().append(names, counts, layer)
        for name, start in zip(names, starts, strict=True):
            written = {token // PAGE: object() for token in range(start, len(self.tokens(layer, name)))}
            self.rows[name] = self.rows.get(name, {}) | written

    def fork(self, parent, child, length=None):
        super().fork(parent, child, length)
        self.rows[child] = self.rows[parent]

    def check(self):
        super().check()
        held = {self.rows[name][token // PAGE] for name, n in self.cache.lengths.items() for token in range(n)}
        assert self.cache.free_pages == self.pages - len(held)


def test_random_operations_match_a_plain_model(backend):
    play(Checked(backend, pages=6, layers=2), 20 if isinstance(backend, Emulated) else 100)


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "int8"])
def test_scales_follow_their_tokens(unemulated, dtype):
    play(Checked(unemulated, pages=6, layers=2, dtype=dtype, v_dim=32), 50)


def test_offsets_follow_their_sequences(backend):
    checked = Checked(backend, pages=6, layers=2, dtype="fp8_e4m3", key_offset=10)
    play(checked, 20 if isinstance(backend, Emulated) else 100)


@pytest.mark.parametrize("dtype", [None, "fp8_e4m3"])
def test_a_deep_copy_has_pages_of_its_own(backend, dtype):
    checked = Checked(backend, layers=2, dtype=dtype, key_offset=10)
    for layer in range(2):
        checked.append(["a", "b"], [20, 3], layer)
    original, checked.cache = checked.cache, copy.deepcopy(checked.cache)
    original.free("a")
    other = backend.put(checked.normal(1, 30, KV_HEADS, DIM))
    original.append(["c"], other, other)
    for layer in range(2):
        checked.attend(["a", "b"], layer=layer)


def test_cpu_tensors_and_a_weight_to_be_like():
    backend = Torch("cpu")
    play(Checked(backend, pages=4, dtype="fp8_e4m3"), 30)
    assert "fp32" in repr(PagedKVCache(1, num_kv_heads=1, head_dim=8, like=backend.torch.nn.Linear(1, 1).weight))


def test_prompts_chunks_and_keywords(unemulated):
    checked = Checked(unemulated, pages=16)
    for names, counts in ((["a", "b"], 40), (["b", "c", "a"], [1, 33, 0]), (["a", "b", "c"], 2)):
        checked.append(names, counts)
        checked.attend(names, counts)
        checked.attend(names, counts, window=(9, 0), softcap=5.0)


def test_forks_share_full_pages_and_the_last_user_of_a_page_keeps_it(backend):
    checked = Checked(backend, pages=5, layers=2)
    for layer in (0, 1):
        checked.append([0], 2 * PAGE + 3, layer)
    checked.fork(0, 1)
    checked.fork(1, 2)
    checked.append([0, 1], [0, 0])
    assert checked.cache.free_pages == 2
    for layer in (0, 1):
        checked.append(range(3), layer=layer)
    assert checked.cache.free_pages == 0
    checked.free(0)
    assert checked.cache.free_pages == 1
    checked.check()


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_random_truncations_and_forks_keep_every_token_and_lose_no_page(backend, dtype):
    checked = Counted(backend, pages=10, layers=2, dtype=dtype)
    rng = checked.rng
    for step in range(15 if isinstance(backend, Emulated) else 200):
        lengths, action = checked.cache.lengths, rng.random()
        name = rng.choice(list(lengths) or [step])
        length = rng.integers(lengths.get(name, 0) + 1)
        length -= length % rng.choice([1, 1, PAGE])
        if action < 0.4 or not lengths:
            names = [name, *(other for other in lengths if other != name and rng.random() < 0.5)]
            counts = rng.integers(0, 2 * PAGE, len(names)).tolist()
            with contextlib.suppress(MemoryError):
                for layer in rng.permutation(2)[: rng.integers(1, 3)]:
                    checked.append(names, counts, layer)
        elif action < 0.6:
            checked.fork(name, step, length if action < 0.55 else None)
        elif action < 0.8:
            checked.truncate(name, length)
        else:
            checked.free(name)
        checked.check()


@pytest.mark.parametrize("length", [0, 5, PAGE, PAGE + 5, 2 * PAGE + 1, 2 * PAGE + 3])
def test_appending_after_a_cut_leaves_the_other_sequences_whole(backend, length):
    checked = Counted(backend, pages=8, dtype="fp8_e4m3")
    checked.append(["whole"], 2 * PAGE + 3)
    checked.fork("whole", "truncated")
    checked.truncate("truncated", length)
    checked.fork("whole", "forked", length)
    checked.append(["truncated", "forked"], 2)
    checked.check()


def test_truncating_undoes_a_step_that_reached_only_some_layers(unemulated):
    checked = Counted(unemulated, pages=8, layers=2)
    for layer in (0, 1, 0):
        checked.append(["a"], 10, layer)
    checked.truncate("a", 18)
    with pytest.raises(ValueError, match="layer 1 has 10 tokens of 'a', and another layer has 18"):
        checked.attend(["a"], layer=1)
    checked.fork("a", "b", 10)
    checked.truncate("a", 10)
    checked.check()
    checked.append(["a", "b"], 4)
    for _ in range(2):  # in chunks, which a fork in the middle of a step would rule out
        checked.append(["a", "b"], 2, layer=1)
        checked.attend(["a", "b"], 2, layer=1)


def test_an_interrupted_append_overwrites_no_token_of_a_longer_fork(unemulated):
    def interrupted(**arguments):
        append_kv(**arguments)
        raise KeyboardInterrupt

    checked = Counted(unemulated, pages=2)
    checked.append(["long"], 9)
    checked.fork("long", "short", 3)
    with mock.patch("rtc_attn.paged_cache.append_kv", interrupted), pytest.raises(KeyboardInterrupt):
        checked.append(["long", "short"])
    checked.check()
    checked.append(["long", "short"])
    checked.check()


def test_an_error_leaves_the_cache_as_it_was(unemulated):
    checked = Checked(unemulated, pages=3)
    checked.append(["a"], PAGE + 1)
    checked.fork("a", "b")
    cache, before = checked.cache, repr(checked.cache)
    shapes = (2, KV_HEADS, DIM), (2, PAGE, KV_HEADS, DIM), (2, 4, DIM), (2, HEADS, DIM)
    x, long, wide, q = (unemulated.put(checked.normal(*shape)) for shape in shapes)
    integers, both = unemulated.put(np.ones(shapes[0], np.int32)), ["a", "b"]
    two = unemulated.put(np.ones(2, np.int32))
    for error, message, call in (
        (MemoryError, "need 2 more, and 1 of 3 are free", lambda: cache.append(["a", "new"], x, x)),
        (MemoryError, "need 3 more", lambda: cache.append(both, long, long)),
        (TypeError, "v has the dtype int32", lambda: cache.append(both, x, integers)),
        (TypeError, "sequences is a str", lambda: cache.append("ab", x, x)),
        (TypeError, "sequences is a set", lambda: cache.append({"a", "b"}, x, x)),
        (TypeError, "sequences is a (ndarray|Tensor)", lambda: cache.attend(two, q)),
        (TypeError, "a name is or holds", lambda: cache.append([two[:1], two[1:]], x, x)),
        (TypeError, "a count is", lambda: cache.append(both, x, x, counts=[two[:1], two[1:]])),
        (TypeError, "a count is True", lambda: cache.append(both, x, x, counts=[True, True])),
        (ValueError, "more than once", lambda: cache.append([1, np.int64(1)], x, x)),
        (TypeError, "v is a NoneType", lambda: cache.append(both, x, None)),
        (ValueError, "'a' more than once", lambda: cache.append(["a", "a"], x, x)),
        (ValueError, r"v has the shape \[2, 4, 64\]; it needs \[2, 2, 64\]", lambda: cache.append(both, x, wide)),
        (ValueError, "B = 1", lambda: cache.append(["a"], x, x)),
        (ValueError, "T = 3", lambda: cache.append(both, x, x, counts=[1, 2])),
        (ValueError, "a count is -1", lambda: cache.append(both, x, x, counts=[3, -1])),
        (ValueError, r"counts is \[2\]", lambda: cache.attend(both, q, counts=[2])),
        (ValueError, "layer is 1", lambda: cache.append(both, x, x, layer=1)),
        (ValueError, "layer is -1", lambda: cache.attend(both, q, layer=-1)),
        (ValueError, "no sequence 'c'", lambda: cache.attend(["a", "c"], q)),
        (TypeError, "takes no k_scale", lambda: cache.attend(both, q, k_scale=2.0)),
        (TypeError, "takes no shared_prefix", lambda: cache.attend(both, q, shared_prefix=PAGE)),
        (ValueError, "no sequence 'c'", lambda: cache.fork("c", "d")),
        (ValueError, "already has a sequence 'b'", lambda: cache.fork("a", "b")),
        (ValueError, "length is 18, but 'a' has only 17 tokens", lambda: cache.fork("a", "c", 18)),
        (ValueError, "length is -1", lambda: cache.fork("a", "c", -1)),
        (TypeError, "length is True", lambda: cache.fork("a", "c", True)),
        (ValueError, "no sequence 'c'", lambda: cache.truncate("c", 0)),
        (ValueError, "length is 18, but 'a' has only 17 tokens", lambda: cache.truncate("a", 18)),
        (ValueError, "length is -1", lambda: cache.truncate("a", -1)),
        (TypeError, "length is 2.0", lambda: cache.truncate("a", 2.0)),
        (TypeError, "length is None", lambda: cache.truncate("a", None)),
        (ValueError, "no sequence 'c'", lambda: cache.free("c")),
    ):
        with pytest.raises(error, match=message):
            call()
        assert repr(cache) == before
    checked.append(both)
    checked.check()


def test_a_layer_needs_the_tokens_that_attend(unemulated):
    checked = Checked(unemulated, layers=3)

    def refused(message, *arguments, **keywords):
        with pytest.raises(ValueError, match=message):
            checked.attend(*arguments, **keywords)

    checked.append(["a", "b"], [3, 0])
    refused("layer 1 has 0 tokens of 'a', and another layer has 3", ["a"], layer=1)
    refused("layer 1 has 0 tokens of 'a'", ["a"], layer=1, causal=False)
    refused("layer 0 has 0 tokens of 'b', and q has 1", ["a", "b"])
    refused("layer 0 has 3 tokens of 'a', and q has 4", ["a"], 4)
    refused("layer 0 has 3 tokens of 'a', and q has 4", ["a", "b"], [4, 0])
    refused("and q has 4", ["a"], 4, causal=False, tree_mask=np.tri(4, dtype=bool))
    checked.attend(["a", "b"], [3, 0])
    checked.attend(["a", "a"], 2)
    checked.attend(["a", "b"], 4, causal=False)  # cross-attention

    checked.append(["a"], 3, layer=1)
    checked.append(["a"])
    refused("layer 1 has 3 tokens of 'a', and another layer has 4", ["a"], layer=1)
    checked.attend(["a"], layer=1, causal=False)
    for _ in range(2):  # a layer may catch up in chunks
        checked.append(["a"], 2, layer=2)
        checked.attend(["a"], 2, layer=2)


def test_a_fork_between_layers_needs_the_rest_of_its_step(unemulated):
    checked = Checked(unemulated, layers=2)
    for layer in (0, 1, 0):
        checked.append(["parent"], 2, layer)
    for child in ("completed", "forgotten"):
        checked.fork("parent", child)
    checked.append(["parent", "completed"], 2, layer=1)
    for layer in (0, 1):
        checked.append(["parent", "completed", "forgotten"], layer=layer)
        checked.attend(["parent", "completed"], layer=layer)
    checked.fork("forgotten", "its child")
    for name in ("forgotten", "its child"):
        with pytest.raises(ValueError, match=f"layer 1 has 3 tokens of '{name}', and another layer has 5"):
            checked.attend([name], layer=1)


def test_a_name_is_the_same_only_as_itself():
    torch, checked = Torch("cpu").torch, Checked(make_backend("reference"))
    good = [0, 1, np.int64(2), "1", b"1", None, (1, ("a", 2)), frozenset([1]), ("a", 0.7), object()]
    checked.append(good, [1] * 8 + [0, 0])
    cache, before, x = checked.cache, checked.cache.lengths, checked.normal(1, KV_HEADS, DIM)
    arrays = [torch.tensor(1), torch.arange(2), np.array(1), [1], ("a", torch.tensor(1)), frozenset([torch.tensor(1)])]
    for name in (*arrays, True, np.False_, 1.0, np.float32(1), float("nan"), (1.0, ("a", 2))):
        for call in (
            lambda name: cache.append([name], x, x),
            lambda name: cache.attend([name], x),
            lambda name: cache.fork(name, "child"),
            lambda name: cache.fork(0, name),
            lambda name: cache.truncate(name, 0),
            cache.free,
        ):
            with pytest.raises(TypeError, match="a name is or holds"):
                call(name)
    with pytest.raises(ValueError, match="counts is tensor"):
        cache.append([0], x, x, counts=torch.tensor([1]))
    assert cache.lengths == before and list(before) == good


@pytest.mark.parametrize("dtype", [None, "fp8_e4m3"])
def test_a_freed_sequence_leaves_nothing_behind(unemulated, dtype):
    checked = Checked(unemulated, pages=2, dtype=dtype)
    for poison in (np.nan, 1e38):
        x = unemulated.put(np.full((1, 2 * PAGE, KV_HEADS, DIM), poison, BF16))
        checked.cache.append(["a"], x, x)
        checked.cache.free("a")
        checked.append(["a"], 3)
        checked.fork("a", "b")
        checked.append(["a", "b"])
        checked.attend(["a", "b"], 4)
        for name in "ab":
            checked.free(name)


@pytest.mark.parametrize(("like", "given"), [("float16", "bfloat16"), ("bfloat16", "float32"), ("int8", "float16")])
def test_values_are_rounded_only_to_a_dtype_that_was_asked_for(unemulated, like, given):
    sizes = {"num_kv_heads": 1, "head_dim": 16, "like": unemulated.put(np.zeros(1, like))}
    implied, asked = PagedKVCache(1, **sizes), PagedKVCache(1, dtype=like, **sizes)
    x = unemulated.put(np.ones((1, 1, 16), given))
    with pytest.raises(TypeError, match=r"k has the dtype \w+, and the cache took \w+ from like"):
        implied.append([0], x, x)
    asked.append([0], x, x)
    assert (implied.lengths, asked.lengths) == ({}, {0: 1})


def test_a_wider_cache_takes_narrower_values():
    cache, x = PagedKVCache(1, num_kv_heads=1, head_dim=8, like=np.zeros(1)), np.full((1, 1, 8), 3, np.float16)
    cache.append([0], x, x)
    assert (cache.attend([0], np.ones((1, 1, 8))) == 3).all()


def test_arrays_on_another_device_are_refused():
    checked = Checked(make_backend("emulated-sm_90a"))
    checked.append([0])
    for other in ("emulated-gfx942", "reference"):
        checked.backend = make_backend(other)
        for call in (checked.append, checked.attend):
            with pytest.raises(ValueError, match="all arrays need to be on one device"):
                call([0])
    assert checked.cache.lengths == {0: 1}


def spy_on_uploads(monkeypatch, array_type):
    library = LIBRARIES[array_type]
    monkeypatch.setattr(library, "upload", mock.Mock(wraps=library.upload))
    return library.upload.call_args_list


@pytest.fixture
def mock_streams(monkeypatch):
    """Two, of which `current_stream` of the emulator's library picks one."""
    library, streams = LIBRARIES[emulator.DeviceArray], [mock.Mock(), mock.Mock()]
    monkeypatch.setattr(library, "current_stream", 0)
    monkeypatch.setattr(StreamOrder, "_current", lambda self: streams[library.current_stream])
    return streams


def test_a_call_on_another_stream_waits_for_the_one_before(mock_streams, monkeypatch):
    checked, uploads = Checked(make_backend("emulated-sm_90a")), spy_on_uploads(monkeypatch, emulator.DeviceArray)
    checked.append([0])
    checked.attend([0])
    assert not any(stream.mock_calls for stream in mock_streams)
    for now, before in ((1, 0), (0, 1)):
        LIBRARIES[emulator.DeviceArray].current_stream = now
        uploads.clear()
        checked.attend([0])
        assert any(call.args[0].ndim == 2 for call in uploads)  # the block table, though it has not changed
        checked.append([0])
        mock_streams[now].wait_event.assert_called_once_with(mock_streams[before].record.return_value)


def test_a_truncated_page_is_reused_after_the_stream_that_reads_it(mock_streams):
    checked = Checked(make_backend("emulated-sm_90a"), pages=1)
    checked.append([0], 3)
    checked.attend([0])
    LIBRARIES[emulator.DeviceArray].current_stream = 1
    checked.truncate(0, 0)
    checked.append([1])
    mock_streams[1].wait_event.assert_called_once_with(mock_streams[0].record.return_value)


def test_an_array_of_another_library_is_ordered_with_the_caches_stream(monkeypatch):
    class Foreign(emulator.DeviceArray):
        pass

    checked, library = Checked(make_backend("emulated-sm_90a")), emulator.Library()
    monkeypatch.setitem(LIBRARIES, Foreign, library)
    x, q = (Foreign(checked.normal(1, heads, DIM), checked.backend.gpu.index) for heads in (KV_HEADS, HEADS))
    checked.cache.append([0], x, x)
    monkeypatch.setattr(library, "stream", lambda device: 9)
    for call in (lambda: checked.cache.append([0], x, x), lambda: checked.cache.attend([0], q)):
        checked.backend.gpu.waits.clear()
        call()
        assert [wait[:2] for wait in checked.backend.gpu.waits] == [(9, 7), (7, 9)]


def test_a_page_is_not_reused_while_another_stream_reads_it(gpu):
    cache = PagedKVCache(2048, num_kv_heads=KV_HEADS, head_dim=DIM, like=gpu.put(np.zeros(1, BF16)))
    ones, twos = (gpu.put(np.full((1, 2048 * PAGE, KV_HEADS, DIM), value, BF16)) for value in (1, 2))
    q, reader, writer = gpu.put(np.zeros((1, 2048 * PAGE, HEADS, DIM), BF16)), Stream(gpu), Stream(gpu)
    cache.append(["old"], ones, ones)
    cache.attend(["old"], q)  # compiles
    with writer.current(), reader.current():
        for _ in range(30):
            out = cache.attend(["old"], q)
        cache.free("old")
        with writer.native if writer.is_cupy else writer.cuda.stream(writer.native):
            cache.append(["new"], twos, twos)
    assert (gpu.get(out) == 1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_pages": 0}, ValueError, "num_pages is 0"),
        ({"num_pages": 2**30}, ValueError, r"num_pages \* block_size is"),
        ({"num_layers": 1.5}, TypeError, "num_layers is 1.5"),
        ({"head_dim": 24, "dtype": "int8"}, ValueError, "head_dim is 24; int8 needs a multiple of 16"),
        ({"dtype": "int4"}, TypeError, "dtype is 'int4'"),
        ({"like": "cuda"}, TypeError, "like is a str"),
    ],
)
def test_a_bad_cache_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        PagedKVCache(**{"num_pages": 1, "num_kv_heads": 1, "head_dim": 8, "like": np.zeros(1)} | change)


def test_calls_stay_warm_and_layers_share_their_uploads(unprepared, preparations, monkeypatch):
    checked, uploads = Checked(make_backend("reference"), pages=16, layers=3), spy_on_uploads(monkeypatch, np.ndarray)
    for layer in range(3):
        checked.append([0], 129, layer)
    uploads.clear()
    for _ in range(5):
        for layer in range(3):
            checked.append([0], PAGE, layer)
            checked.attend([0], layer=layer)
    assert preparations.count("paged_attention") == 1
    assert len(uploads) == 5 * 3  # slots, a table and lengths


@pytest.mark.parametrize("dtype", [None, "fp8_e4m3"])
def test_the_full_pages_that_all_sequences_start_with_are_a_shared_prefix(backend, dtype, unprepared, monkeypatch):
    monkeypatch.setattr("rtc_attn.ops.attention.shared_prefix.LEAST_SAVED_BYTES", 0)
    monkeypatch.setattr("rtc_attn.paged_cache.paged_attention", spy := mock.Mock(wraps=paged_attention))
    checked = Checked(backend, layers=2, dtype=dtype)

    def shared(*arguments, **keywords):
        checked.attend(*arguments, **keywords)
        return spy.call_args.kwargs["shared_prefix"]

    checked.append(["a", "other"], [3 * PAGE + 2, PAGE])
    checked.append(["a"], PAGE + 1, layer=1)
    for child, length in (("b", None), ("short", 3 * PAGE - 1), ("empty", 0)):
        checked.fork("a", child, length)
    assert shared(["a", "b"]) == shared(["a", "b"], [5, 1]) == 3 * PAGE  # though some queries lie in the prefix
    assert shared(["a", "b"], layer=1, causal=False) == PAGE
    assert shared(["a", "short", "b"]) == 2 * PAGE
    checked.append(["short"], 2)
    assert shared(["a", "short", "b"]) == 2 * PAGE
    assert shared(["a"]) is shared(["a", "other", "b"]) is shared(["empty", "a", "b"], [0, 1, 1]) is None


def test_a_shared_prefix_is_found_once_per_step_and_calls_stay_warm(unprepared, preparations, monkeypatch):
    monkeypatch.setattr("rtc_attn.paged_cache.pages._common_pages", spy := mock.Mock(wraps=_common_pages))
    checked = Checked(make_backend("reference"), pages=32, layers=3)
    for layer in range(3):
        checked.append(["a", "other"], 129, layer)
    checked.fork("a", "b")
    for names, searches in ((["a", "b"], 3), (["a", "other"], 0)):
        spy.reset_mock()
        preparations.clear()
        for _ in range(3):
            for layer in range(3):
                checked.append(names, PAGE, layer)
                checked.attend(names, layer=layer)
        assert (spy.call_count, preparations.count("paged_attention")) == (searches, 1)


def test_a_graph_cannot_capture_it(monkeypatch):
    checked = Checked(make_backend("emulated-sm_90a"))
    monkeypatch.setattr(checked.backend.gpu, "capturing", True)
    with pytest.raises(RuntimeError, match="a graph cannot capture"):
        checked.append([0])


def test_it_shows_what_it_holds():
    checked = Checked(make_backend("reference"), pages=256, layers=2, dtype="int8")
    checked.append(["prompt"], 40)
    for n in range(9):
        checked.fork("prompt", n)
    assert repr(checked.cache) == (
        "<PagedKVCache int8 on the CPU, 2.2 MiB: layers=2, kv_heads=2, head_dim=64\n"
        " 3 of 256 pages of 16 tokens in use, 3 shared; "
        "lengths={'prompt': 40, 0: 40, 1: 40, 2: 40, 3: 40, 4: 40, 5: 40, 6: 40, and 2 more}>"
    )


def test_the_example_in_the_docs_prints_what_they_show(capsys):
    page = (ROOT / "docs" / "kv-cache.md").read_text()
    code, output = (re.search(f"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("python", "text"))
    exec(code, {})
    assert capsys.readouterr().out == output
