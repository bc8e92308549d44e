"""PagedKVCache, against a model that keeps each sequence's tokens in plain arrays."""

import re
from pathlib import Path

import numpy as np
import pytest

from rtc_attn import PagedKVCache, dequantize, quantize
from rtc_attn.ops import paged_attention
from tests import oracle
from tests.backends import Emulated, Torch, make_backend
from tests.oracle import BF16

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 64, 16


class Checked:
    """Does everything to a cache and to the model."""

    def __init__(self, backend, pages=8, layers=1, dtype=None, v_dim=DIM):
        self.backend, self.rng, self.dtype, self.v_dim = backend, np.random.default_rng(0), dtype, v_dim
        sizes = {"num_kv_heads": KV_HEADS, "head_dim": DIM, "v_dim": v_dim, "num_layers": layers}
        self.cache = PagedKVCache(pages, like=backend.put(self.normal(1)), dtype=dtype, **sizes)
        self.layers = [{} for _ in range(layers)]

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
        kv, cuts, packing = self.draw(names, counts, KV_HEADS, DIM + self.v_dim)
        k, v = kv[..., :DIM], kv[..., DIM:]
        self.cache.append(names, self.backend.put(k), self.backend.put(v), layer=layer, **packing)
        rows = np.concatenate([self.stored(k), self.stored(v)], -1).astype(float).reshape(-1, *kv.shape[-2:])
        for name, new in zip(names, np.split(rows, cuts), strict=True):
            self.layers[layer][name] = np.concatenate([self.tokens(layer, name), new])

    def attend(self, names, counts=None, layer=0, **keywords):
        q, cuts, packing = self.draw(names, counts, HEADS, DIM)
        out, lse = self.backend.call(self.cache.attend, names, q, layer=layer, return_lse=True, **packing, **keywords)
        assert out.shape == (*q.shape[:-1], self.v_dim)
        queries = np.split(q.astype(float).reshape(-1, HEADS, DIM), cuts)
        inputs = [(x, *np.split(self.tokens(layer, name), [DIM], -1)) for name, x in zip(names, queries, strict=True)]
        (exact, exact_lse), (plain, _) = (
            map(np.concatenate, zip(*(oracle.attend(*x, weights, **keywords) for x in inputs), strict=True))
            for weights in (None, BF16)
        )
        oracle.assert_as_good_as_plain(out.reshape(exact.shape), exact, plain.astype(BF16))
        oracle.assert_lse_close(lse.reshape(exact_lse.shape), exact_lse)

    def fork(self, parent, child):
        self.cache.fork(parent, child)
        for layer, sequences in enumerate(self.layers):
            sequences[child] = self.tokens(layer, parent)

    def free(self, name):
        self.cache.free(name)
        for sequences in self.layers:
            sequences.pop(name, None)

    def check(self):
        lengths = {name: max(len(s.get(name, ())) for s in self.layers) for layer in self.layers for name in layer}
        assert self.cache.lengths == lengths
        for layer in range(len(self.layers)) if lengths else ():
            self.attend(list(lengths), layer=layer)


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


def test_random_operations_match_a_plain_model(backend):
    play(Checked(backend, pages=6, layers=2), 20 if isinstance(backend, Emulated) else 100)


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "int8"])
def test_scales_follow_their_tokens(unemulated, dtype):
    play(Checked(unemulated, pages=6, layers=2, dtype=dtype, v_dim=32), 50)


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


def test_an_error_leaves_the_cache_as_it_was(unemulated):
    checked = Checked(unemulated, pages=3)
    checked.append(["a"], PAGE + 1)
    checked.fork("a", "b")
    cache, before = checked.cache, repr(checked.cache)
    shapes = (2, KV_HEADS, DIM), (2, PAGE, KV_HEADS, DIM), (2, 4, DIM), (2, HEADS, DIM)
    x, long, wide, q = (unemulated.put(checked.normal(*shape)) for shape in shapes)
    integers, both = unemulated.put(np.ones(shapes[0], np.int32)), ["a", "b"]
    for error, message, call in (
        (MemoryError, "need 2 more, and 1 of 3 are free", lambda: cache.append(["a", "new"], x, x)),
        (MemoryError, "need 3 more", lambda: cache.append(both, long, long)),
        (TypeError, "v has the dtype int32", lambda: cache.append(both, x, integers)),
        (TypeError, "sequences is a str", lambda: cache.append("ab", x, x)),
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
        (ValueError, "no sequence 'c'", lambda: cache.fork("c", "d")),
        (ValueError, "already has a sequence 'b'", lambda: cache.fork("a", "b")),
        (ValueError, "no sequence 'c'", lambda: cache.free("c")),
    ):
        with pytest.raises(error, match=message):
            call()
        assert repr(cache) == before
    checked.append(both)
    checked.check()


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


def test_calls_stay_warm_and_layers_share_their_uploads(monkeypatch):
    checked, uploads = Checked(make_backend("reference"), pages=16, layers=3), []
    monkeypatch.setattr(checked.cache._library, "upload", lambda values, device: uploads.append(values) or values)
    for layer in range(3):
        checked.append([0], 129, layer)
    uploads.clear()
    paged_attention._OPERATION._prepared.clear()
    for _ in range(5):
        for layer in range(3):
            checked.append([0], PAGE, layer)
            checked.attend([0], layer=layer)
    assert len(paged_attention._OPERATION._prepared) == 1
    assert len(uploads) == 5 * 3  # slots, a table and lengths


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
        "<PagedKVCache int8 on the CPU, 2.1 MiB: layers=2, kv_heads=2, head_dim=64\n"
        " 3 of 256 pages of 16 tokens in use, 3 shared; "
        "lengths={'prompt': 40, 0: 40, 1: 40, 2: 40, 3: 40, 4: 40, 5: 40, 6: 40, and 2 more}>"
    )


def test_the_example_in_the_docs_prints_what_they_show(capsys):
    page = (Path(__file__).parent.parent / "docs" / "kv-cache.md").read_text()
    code, output = (re.search(f"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("python", "text"))
    exec(code, {})
    assert capsys.readouterr().out == output
