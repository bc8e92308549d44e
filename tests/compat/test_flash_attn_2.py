"""FlashAttention-2's attention calls."""

import inspect

import numpy as np
import pytest

from rtc_attn.compat import flash_attn_2
from rtc_attn.compat.flash_attn_2 import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from rtc_attn.jit.program import SCRATCH
from rtc_attn.runtime.operation import OPERATIONS, Operation
from tests.support.arrays import junk
from tests.support.backends import ON_GPU, Emulated, Reference, Torch, make_backend, on_backends
from tests.support.flash_2_cases import RandomCall
from tests.support.flash_cases import BATCHED, CAPACITY, HEADS, PACKED, Step, StepInputs, assert_sequence, qkv
from tests.support.oracle import BF16, E4M3, assert_same_bits

SLOPES = np.random.default_rng(0).uniform(0, 0.3, (3, HEADS)).astype(np.float32)
TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "func": f"q, k, v, {TAIL}",
    "kvpacked_func": f"q, kv, {TAIL}",
    "qkvpacked_func": f"qkv, {TAIL}",
    "varlen_func": f"q, k, v, {LENGTHS}, {TAIL}, block_table=None",
    "varlen_kvpacked_func": f"q, kv, {LENGTHS}, {TAIL}",
    "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
    "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_upstreams(name):
    parameters = inspect.signature(getattr(flash_attn_2, f"flash_attn_{name}")).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    ("name", "seed"), on_backends([(seed,) for seed in range(18)], sm_90a=[(3,), (8,)], gfx942=[(4,)])
)
def test_random_calls(name, seed):
    call = RandomCall(seed)
    out, lse, probabilities = make_backend(name).call(call.function, *call.arrays, *call.rest, True)
    call.check(out, lse)
    assert (probabilities.shape, probabilities.dtype) == ((0,), BF16)


@pytest.fixture(params=["cpu", pytest.param("torch", marks=pytest.mark.gpu)])
def tensors(request):
    return Torch("cpu") if request.param == "cpu" else make_backend("torch")


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_gradients(tensors, seed):
    torch, call = tensors.torch, RandomCall(seed, dropout=0.25 * (seed >= 118))
    leaves = [tensors.put(x).requires_grad_() for x in call.arrays]
    torch.manual_seed(seed)
    drawn = torch.randint(2**62, (1,), device=tensors.device).item()
    torch.manual_seed(seed)
    out = call.function(*leaves, *map(tensors.put, call.rest))
    gradients = torch.autograd.grad(out, leaves, tensors.put(call.d_out))
    call.check(tensors.get(out.detach()), None, [*map(tensors.get, gradients)], drawn)


def test_the_backward_kernels_take_a_packed_kv_and_an_lse_of_plus_infinity(monkeypatch):
    """Autograd takes no emulated arrays, so the test hands the forward call to the backward operation."""
    backend, call, seen, run = Emulated("sm_90a"), RandomCall(4), [], Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda self, *given: seen.append(given) or run(self, *given))
    out, lse, _ = backend.call(call.function, *call.arrays, *call.rest, True)
    assert np.isposinf(lse).any()
    arrays = {name: x for name, x in seen[0][0].items() if name != SCRATCH} | {"d_out": backend.put(call.d_out)}
    gradients = OPERATIONS["flash_attn_2_backward"](arrays, seen[0][1])
    call.check(out, lse, [backend.get(gradients[name]) for name in ("d_q", "d_kv")])


@pytest.mark.parametrize("unemulated", ["reference", ON_GPU[0]], indirect=True)
def test_dropout_of_other_arrays_follows_numpys_generator(unemulated, monkeypatch):
    monkeypatch.setattr(np.random, "randint", np.random.RandomState(0).randint)
    call, twin = RandomCall(0, dropout=0.25), np.random.RandomState(0)
    for _ in range(2):
        call.check(unemulated.call(call.function, *call.arrays, *call.rest), seed=twin.randint(2**62))


def as_version_3(lse):
    assert not np.isneginf(lse).any()
    return np.where(np.isposinf(lse), -np.inf, lse)


def version_2_arguments(inputs):
    return {name.replace("page_", "block_"): x for name, x in inputs.given.items() if x is not None}


STEPS = [
    Step("decode", options={"alibi_slopes": SLOPES}),
    Step("paged", q_len=3, new=2, paged=True, rotary=32, options={"causal": True, "alibi_slopes": SLOPES}),
    Step("full", None, options={"softcap": 1.5, "num_splits": 3, "softmax_scale": 0.3}),
    Step("one length", 40, 3, 3, rotary=64, queries_advance=False, options={"rotary_interleaved": False}),
    Step("rows and padding", new=1, rows=(4, 0, 2), padding=(9, 0, 31)),
    Step("the longest window", q_len=3, new=3, rotary=16, options={"window_size": (CAPACITY - 1, -1)}),
    Step("a right side", q_len=3, new=3, rotary=16, options={"window_size": (-1, 5)}),
    Step("no window", q_len=3, new=3, rotary=16, queries_advance=False, options={"window_size": (CAPACITY,) * 2}),
]


@pytest.mark.parametrize(
    ("name", "step"),
    on_backends([(step,) for step in STEPS], sm_90a=[(step,) for step in STEPS[:2]]),
    ids=lambda x: getattr(x, "name", x),
)
def test_with_a_cache(name, step):
    backend, inputs = make_backend(name), StepInputs(step)
    given = {name: backend.put(x) for name, x in version_2_arguments(inputs).items()}
    out, lse = map(backend.get, flash_attn_with_kvcache(**given, return_softmax_lse=True))
    inputs.check(out, as_version_3(lse), backend.get(given["k_cache"]), backend.get(given["v_cache"]))


def paged_call(**changes):
    """Sequences of 70, 0 and 31 keys in pages, and the arguments that attend to them."""
    inputs = StepInputs(Step("pages", q_len=(20, 2, 1), paged=True, options={"causal": True, "alibi_slopes": SLOPES}))
    given = version_2_arguments(inputs)
    given["cu_seqlens_k"] = np.cumsum([0, *given.pop("cache_seqlens")], dtype=np.int32)
    return inputs, {name.removesuffix("_cache"): x for name, x in given.items()} | {"max_seqlen_k": 70} | changes


def test_varlen_with_a_block_table(backend):
    inputs, given = paged_call()
    out, lse, _ = backend.call(flash_attn_varlen_func, **given, return_attn_probs=True)
    inputs.check(out, as_version_3(lse), given["k"], given["v"])


def test_more_keys_than_a_row_of_the_table_holds(monkeypatch):
    backend, (_, given) = Emulated("sm_90a"), paged_call(cu_seqlens_k=np.int32([0, 70, 70, 71 + CAPACITY]))
    out = backend.call(flash_attn_varlen_func, **given).astype(np.float32)
    assert np.isfinite(out[:22]).all()
    assert np.isnan(out[22]).all()
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    for place in (backend, Reference()):
        with pytest.raises(ValueError, match=f"sequence 2 has a length of 97; its part of block_table .* {CAPACITY}"):
            place.call(flash_attn_varlen_func, **given)


def test_split_keys_give_plus_infinity_too(backend):
    q, k, v = qkv((1, 70), (1, 66))
    keywords = {"causal": True, "num_splits": 2}
    out, lse = backend.call(flash_attn_with_kvcache, q, k, v, **keywords, return_softmax_lse=True)
    assert_sequence(out[0], as_version_3(lse[0]), q[0], k[0], v[0], None, 0, keywords)


def test_no_keys_at_all(backend):
    out, lse, _ = backend.call(flash_attn_func, *qkv((2, 20), (2, 0)), return_attn_probs=True)
    assert (out == 0).all()
    assert np.isposinf(lse).all()


STACKED = junk((2, 5, 3, HEADS, 64), BF16)


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "message"),
    [
        ("func", BATCHED, {"softcap": 2.0, "alibi_slopes": SLOPES[0]}, "softcap was given with alibi_slopes"),
        ("func", BATCHED, {"dropout_p": 0.1, "return_attn_probs": True}, "return_attn_probs was given with dropout_p"),
        ("func", BATCHED, {"dropout_p": 1}, "dropout_p is 1.0; it needs to be at least 0 and below 1"),
        ("func", BATCHED, {"dropout_p": float("nan")}, "dropout_p is nan"),
        ("func", BATCHED, {"dropout_p": None}, "dropout_p is a NoneType"),
        ("func", BATCHED, {"alibi_slopes": SLOPES}, r"alibi_slopes has the shape \[3, 8\]"),
        ("func", qkv((2, 3), (2, 5), E4M3), {}, "q has the dtype fp8_e4m3"),
        ("with_kvcache", qkv((2, 3), (2, 5), E4M3), {}, "q has the dtype fp8_e4m3"),
        ("with_kvcache", BATCHED, {"block_table": [[0]]}, r"block_table has the shape \[1, 1\]"),
        ("qkvpacked_func", [None], {}, "qkv is None"),
        ("qkvpacked_func", [STACKED[:, :, :2]], {}, r"qkv has the shape .* it needs \[2, 5, 3, 8, 64\]"),
        ("kvpacked_func", [BATCHED[0], STACKED], {}, r"kv has the shape .* it needs \[2, 5, 2, 8, 64\]"),
        ("kvpacked_func", [BATCHED[0], None], {}, "kv is None"),
        ("varlen_qkvpacked_func", [STACKED, [0, 2], 2], {}, r"qkv has the shape .* it needs \[T, 3, H, D\]"),
        ("varlen_qkvpacked_func", [STACKED[0], None, 2], {}, "cu_seqlens is None"),
        ("varlen_func", [*BATCHED, None, None, 3, 5], {}, "cu_seqlens_q is None"),
        ("varlen_func", PACKED, {"block_table": [[0]] * 4}, r"k has the shape \[78, 2, 64\]"),
        ("varlen_func", (), paged_call(dropout_p=0.1)[1], "dropout_p is 0.1; with block_table it needs to be 0"),
        ("varlen_func", (), paged_call(cu_seqlens_k=[0, 70])[1], r"cu_seqlens_k has the shape \[2\]; it needs \[4\]"),
        ("varlen_func", (), paged_call(cu_seqlens_k=[0, 70, 60, 80])[1], "cu_seqlens_k needs to rise"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(name, arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(flash_attn_2, f"flash_attn_{name}")(*arguments, **keywords)


def test_a_refused_call_appends_nothing():
    inputs = StepInputs(Step("refused", new=1, options={"softcap": 2.0, "alibi_slopes": SLOPES}))
    before = inputs.given["k_cache"].copy()
    with pytest.raises(ValueError, match="softcap was given with alibi_slopes"):
        flash_attn_with_kvcache(**version_2_arguments(inputs))
    assert_same_bits(inputs.given["k_cache"], before)


def test_what_has_no_gradient_says_so_in_backward(tensors):
    q, k, v = map(tensors.put, BATCHED)
    paged = {name: tensors.put(x) for name, x in paged_call()[1].items()}
    paged["q"].requires_grad_()
    for out, message in (
        (flash_attn_func(q, k, v, alibi_slopes=tensors.put(SLOPES[0]).requires_grad_()), "respect to alibi_slopes"),
        (flash_attn_varlen_func(**paged), "with_block_table has no gradient"),
        (flash_attn_with_kvcache(q.requires_grad_(), k, v), "with_kvcache has no gradient"),
    ):
        with pytest.raises(RuntimeError, match=message):
            out.sum().backward()


def test_autocast_converts_a_packed_array(tensors):
    q, kv = tensors.put(BATCHED[0]), tensors.put(np.stack(BATCHED[1:], 2))
    with tensors.torch.autocast(tensors.device, q.dtype):
        out = flash_attn_2.flash_attn_kvpacked_func(q, kv.float())
    assert out.equal(flash_attn_2.flash_attn_kvpacked_func(q, kv))
