"""PyTorch's autograd over the public calls, eager and compiled, against float64 autograd of plain operators."""

import functools
import weakref

import numpy as np
import pytest

import rtc_attn
from rtc_attn import ColumnMask, PagedKVCache, apply_rope, attention, merge_states
from rtc_attn.compat import flash_attn, paddle
from tests.support.backends import make_backend, missing

try:
    import torch
    from torch.utils.checkpoint import checkpoint
except ImportError:
    torch = None


@pytest.fixture(autouse=True)
def _seeded():
    if torch is None:
        missing("PyTorch is not installed")
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    return (
        functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
        if request.param == "compiled"
        else lambda f: f
    )


def leaves(place, *shapes, dtype="float16"):
    return [torch.randn(shape, device=place).to(getattr(torch, dtype)).requires_grad_() for shape in shapes]


def qkv(place, q_len=70, k_len=150, **more):
    return leaves(place, (2, q_len, 4, 64), (2, k_len, 2, 64), (2, k_len, 2, 64), **more)


def plain(q, k, v, sinks=None, bias=0, window=(10**6, 10**6), visible=True):
    """(out, lse) in the dtype of the inputs, but with the softmax in at least fp32."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = ~((behind <= window[0]) & (-behind <= window[1]) & visible).to(q.device)
    scores = (torch.einsum("bihd,bjhd->bhij", q, k) / 8 + bias).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1)[..., : k.shape[1]].to(q.dtype), v)
    return out, scores.logsumexp(-1).transpose(1, 2)


def gradients(function, inputs):
    """Of a loss that weighs every element of every result, with the same weights each time."""
    results, generator = function(*inputs), torch.Generator().manual_seed(1)
    results = results if isinstance(results, tuple) else (results,)
    weights = [torch.randn(x.shape, generator=generator).half().to(x) for x in results]
    return torch.autograd.grad(results, inputs, weights)


def assert_gradients_match(ours, theirs, inputs):
    """With at most twice the error of `theirs` in the same dtype."""
    exact = gradients(theirs, [x.detach().double().requires_grad_() for x in inputs])
    for got, rounded, wanted, x in zip(gradients(ours, inputs), gradients(theirs, inputs), exact, inputs, strict=True):
        assert (got.shape, got.dtype) == (x.shape, x.dtype)
        assert (got - wanted).norm() <= 2 * (rounded - wanted).norm() + 1e-6 * wanted.norm()


CAUSAL = (10**6, 0)


def test_attention_is_differentiable_in_everything_through_both_results(place, wrap):
    def ours(q, k, v, sinks, bias):
        return attention(q, k, v, sinks=sinks, bias=bias, causal=True, return_lse=True)

    inputs = qkv(place) + leaves(place, (4,), (4, 70, 150))
    assert_gradients_match(wrap(ours), functools.partial(plain, window=CAUSAL), inputs)


@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_a_loss_on_one_result(place, wrap, result):
    ours = wrap(lambda q, k, v: attention(q, k, v, return_lse=True)[result] + v.sum() * 0)
    assert_gradients_match(ours, lambda q, k, v: plain(q, k, v)[result] + v.sum() * 0, qkv(place))


def test_one_tensor_as_q_k_and_v_under_a_column_mask(place, wrap):
    mask = ColumnMask.causal_documents([30, 100, 20])
    visible = torch.from_numpy(mask.to_dense())
    ours = wrap(lambda x: attention(x, x, x, mask=mask))
    assert_gradients_match(ours, lambda x: plain(x, x, x, visible=visible)[0], leaves(place, (2, 150, 2, 64)))


def test_the_cpu_path_is_exact_in_float64():
    inputs = leaves("cpu", (2, 3, 2, 8), (2, 4, 1, 8), (2, 4, 1, 8), (2,), (2, 1, 4), dtype="float64")
    rules = {
        "causal": True,
        "softcap": 1.5,
        "alibi_slopes": [0.1, 0.2],
        "seq_lens_k": [4, 2],
        "dropout": 0.3,
        "seed": 5,
    }
    assert torch.autograd.gradcheck(lambda q, k, v, z, b: attention(q, k, v, sinks=z, bias=b, **rules), inputs)


def test_merge_states(place, wrap):
    def ours(q, k, v):
        first, second = (attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(60), slice(60, None)))
        nothing = attention(q, k[:, :0], v[:, :0], return_lse=True)
        return merge_states([first[0], second[0], nothing[0]], torch.stack([first[1], second[1], nothing[1]]))

    assert_gradients_match(wrap(ours), plain, qkv(place))


def test_merging_only_empty_states_gives_gradients_of_zero(place):
    outs, lses = (
        torch.full(shape, value, device=place, requires_grad=True)
        for shape, value in (((2, 3, 8), torch.nan), ((2, 3), -torch.inf))
    )
    assert not any(grad.any() for grad in gradients(merge_states, [outs, lses]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(place, wrap, interleaved):
    angles = torch.rand(20, 24, device=place) * 6
    cos, sin, pair = (
        angles.cos(),
        angles.sin(),
        [slice(0, 48, 2), slice(1, 48, 2)] if interleaved else [slice(24), slice(24, 48)],
    )

    def theirs(x):
        out, (a, b), (c, s) = x.clone(), (x[..., part] for part in pair), (t[3:13, None].to(x) for t in (cos, sin))
        out[..., pair[0]], out[..., pair[1]] = a * c - b * s, a * s + b * c
        return out

    ours = wrap(lambda x: apply_rope(x, cos, sin, starts=[3, 3], interleaved=interleaved))
    assert_gradients_match(ours, theirs, leaves(place, (2, 10, 3, 64)))


@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_dropout_follows_the_generator_and_both_passes_drop_the_same(place, wrap, is_checkpointed):
    def attend(q, k, v):
        return attention(q, k, v, dropout=0.5, deterministic=True)

    function = functools.partial(checkpoint, attend, use_reentrant=False) if is_checkpointed else attend
    inputs, runs = qkv(place), []
    for _ in range(2):
        torch.compiler.reset()  # on CUDA, a compiled checkpoint seeds a generator of its own at its first call
        torch.manual_seed(3)
        runs.append(gradients(wrap(function), inputs))
    assert all(map(torch.equal, *runs))
    assert not torch.equal(*(wrap(function)(*inputs) for _ in range(2)))

    # out is linear in v, so <d_out, out> = <dv, v>. With d_out = out, another pattern would halve the latter.
    out, v = wrap(function)(*inputs), inputs[2]
    (dv,) = torch.autograd.grad(out, v, out.detach())
    torch.testing.assert_close((dv.double() * v).sum(), out.double().square().sum(), rtol=1e-3, atol=0)


def test_a_dual_tensor_is_refused_and_not_stripped_of_its_tangent(place):
    q, k, v = (x.detach() for x in qkv(place))
    with torch.autograd.forward_ad.dual_level():
        assert attention(q, k, v).shape == q.shape
        with pytest.raises(TypeError, match="k is a dual tensor"):
            attention(q, torch.autograd.forward_ad.make_dual(k, k), v)


def test_autocast_takes_fp32_beside_16_bits(place, wrap):
    (q, k, v), dtype = qkv(place), torch.float16
    q32 = q.detach().float().requires_grad_()
    with torch.autocast(place, dtype):
        got = gradients(wrap(attention), [q32, k, v])
        with torch.no_grad():
            assert wrap(attention)(q32, k, v).dtype == dtype
    assert got[0].dtype == torch.float32
    torch.testing.assert_close(got[0].half(), gradients(attention, [q, k, v])[0])
    with pytest.raises(TypeError, match="dtype"):
        attention(q32, k, v)


def test_inductor_compiles_training_with_dynamic_lengths(place):
    compiled = torch.compile(lambda q, k, v: attention(q * 2, k, v, causal=True) / 2, fullgraph=True, dynamic=True)
    for lengths in ((70, 150), (90, 91)):
        assert_gradients_match(compiled, lambda q, k, v: plain(q * 2, k, v, window=CAUSAL)[0] / 2, qkv(place, *lengths))


@pytest.mark.gpu
def test_a_cuda_graph_holds_both_passes_and_draws_a_new_pattern_at_each_replay():
    make_backend("torch")
    inputs, graph, stream = qkv("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        return torch.autograd.grad(attention(*inputs, dropout=0.5, deterministic=True).sum(), inputs)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    replays = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        replays.append([x.clone() for x in captured])
        torch.manual_seed(seed)
        assert all(map(torch.equal, replays[-1], step()))
    assert not torch.equal(replays[0][0], replays[1][0])


@pytest.mark.gpu
def test_pytorchs_switch_makes_the_gradients_deterministic(launches):
    make_backend("torch")
    for is_on in (True, False):
        torch.use_deterministic_algorithms(is_on)
        gradients(attention, qkv("cuda", 33))
        params = launches.get("backward") or launches["backward_hopper"].common
        assert (params.tiling.progress is not None) == is_on


def test_a_tensor_that_changes_before_the_backward_pass_is_noticed():
    q, k, v = qkv("cpu")
    keys = k * 1
    out = attention(q, keys, v)
    keys += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_our_own_writes_are_noticed_too(place):
    q, k, v = qkv(place)
    keys, table = k.detach(), torch.ones(150, 32, device=place)
    out = attention(q, keys, v)
    apply_rope(keys, table, table, out=keys)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_lists_and_numpy_arrays_may_change_before_the_backward_pass():
    inputs, lengths, seed = qkv("cpu"), [150, 9], np.array([1])
    first, second = (attention(*inputs, seq_lens_k=lengths, dropout=0.5, seed=seed).sum() for _ in range(2))
    expected = torch.autograd.grad(first, inputs)
    lengths[1], seed[0] = 100, 2
    assert all(map(torch.equal, torch.autograd.grad(second, inputs), expected))


def test_a_mask_that_was_first_used_in_inference_mode_serves_training(place):
    inputs, mask = qkv(place, 150), ColumnMask.causal_documents([50, 100])
    with torch.inference_mode():
        attention(*inputs, mask=mask)
        lengths = torch.tensor([150, 150], device=place)
    assert gradients(functools.partial(attention, mask=mask, seq_lens_k=lengths), inputs)[0].any()


def test_a_result_with_no_gradient_may_stay_out_of_the_loss(wrap):
    both = wrap(lambda q, k, v: (attention(q, k, v), attention(q, k, v, k_scale=0.5)))
    inputs = qkv("cpu")
    assert all(map(torch.equal, gradients(lambda *x: both(*x)[0], inputs), gradients(attention, inputs)))


def test_a_scalar_that_requires_a_gradient_is_refused():
    with pytest.raises(TypeError, match="softmax_scale requires a gradient, and is read as a constant"):
        flash_attn.flash_attn_func(*qkv("cpu"), softmax_scale=torch.tensor(0.3, requires_grad=True))


def test_inference_saves_nothing_and_asks_for_no_lse(preparations):
    inputs = qkv("cpu", 5, 7)
    with torch.no_grad():
        assert attention(*inputs).grad_fn is None
        attention(*inputs)
    attention(*(x.detach() for x in inputs))
    assert preparations == ["attention"]


def _paged(q, k, v):
    table = torch.arange(2, device=q.device)[:, None]
    return rtc_attn.paged_attention(q, k, v, table, torch.full((2,), 150, device=q.device))


WITHOUT_GRADIENT = {
    "paged_attention has no gradient; its argument q requires one": _paged,
    "attention has no gradient with out=": lambda q, k, v: attention(
        q, k, v, out=torch.empty_like(q, requires_grad=False)
    ),
    "attention has no gradient with an 8-bit k": lambda q, k, v: attention(
        q, *[x.detach().to(torch.float8_e4m3fn) for x in (k, v)]
    ),
    "attention has no gradient with k_scale": lambda q, k, v: attention(q, k, v, k_scale=0.5),
    "attention has no gradient with respect to alibi_slopes": lambda q, k, v: attention(
        q, k, v, alibi_slopes=q[0, 0, :, 0]
    ),
    "apply_rope has no gradient with respect to cos": lambda q, k, v: apply_rope(q, k[0, :, 0, :8], v[0, :, 0, :8]),
    "dequantize has no gradient": lambda q, k, v: rtc_attn.dequantize(q, 2.0),
}


@pytest.mark.parametrize("message", WITHOUT_GRADIENT)
def test_a_call_with_no_gradient_runs_and_says_so_in_backward(place, wrap, message):
    inputs, function = qkv(place), WITHOUT_GRADIENT[message]
    out = wrap(function)(*inputs)
    with torch.no_grad():
        assert torch.equal(out, function(*inputs))
    with pytest.raises(RuntimeError, match=message):
        out.float().sum().backward()


def test_out_may_be_a_leaf_that_requires_a_gradient():
    q, k, v = qkv("cpu")
    expected = attention(q, k, v)
    out = attention(q, k, v, out=q)
    assert torch.equal(q, expected)
    with pytest.raises(RuntimeError, match="attention has no gradient with out="):
        out.sum().backward()


def test_a_gradient_is_not_lost_silently_in_a_cache():
    q, k, v = qkv("cpu", 1, 20)
    cache = PagedKVCache(8, num_kv_heads=2, head_dim=64, like=k)
    cache.append(["a", "b"], k, v)
    with pytest.raises(RuntimeError, match="paged_attention has no gradient; its argument k_cache requires one"):
        cache.attend(["a", "b"], q.detach()).sum().backward()


def test_caches_that_are_views_of_one_tensor_are_marked_and_keep_no_activation_alive():
    (q, k, v), caches = qkv("cpu", 1, 1), torch.zeros((2, 1, 16, 2, 64), dtype=torch.float16).unbind()
    for step in range(2):
        activation = k[:1, 0].exp()
        kept, keys = weakref.ref(activation), activation * v[:1, 0]  # whose history holds it
        rtc_attn.append_kv(keys, keys, *caches, [step])
        del activation, keys
        assert kept() is None
    with pytest.raises(RuntimeError, match="paged_attention has no gradient"):
        rtc_attn.paged_attention(q[:1].detach(), *caches, [[0]], [2]).sum().backward()


@pytest.mark.parametrize("function", [attention, flash_attn.flash_attn_func])
def test_a_second_derivative_says_so_in_backward(place, function):
    inputs = qkv(place)
    (dq,) = torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="attention has no second derivative"):
        dq.sum().backward()


def test_another_librarys_result_cannot_carry_a_gradient():
    q, k, v = qkv("cpu")
    with pytest.raises(TypeError, match=r"k requires a gradient.* it needs k\.detach\(\)"):
        attention(q.detach().numpy(), k, v)


def _heads_first(results):
    return results[0], results[1].transpose(1, 2)


def test_flash_attn_func(place):
    ours = functools.partial(
        flash_attn.flash_attn_func, window_size=(40, 3), deterministic=True, return_attn_probs=True
    )
    assert_gradients_match(ours, lambda *x: _heads_first(plain(*x, window=(40, 3))), qkv(place))


def test_flash_attn_varlen_func(place):
    def ours(*arrays):
        starts = [torch.tensor([0, n, 2 * n], device=place) for n in (70, 150)]
        out = flash_attn.flash_attn_varlen_func(*(x.flatten(0, 1) for x in arrays), *starts, 70, 150, causal=True)
        return out.unflatten(0, (2, 70))

    assert_gradients_match(ours, lambda *x: plain(*x, window=CAUSAL)[0], qkv(place))


def test_flash_attn_qkvpacked_func(place):
    packed = flash_attn.flash_attn_qkvpacked_func
    assert_gradients_match(packed, lambda x: plain(*x.unbind(2))[0], leaves(place, (2, 70, 3, 2, 64)))
    grouped = functools.partial(packed, num_heads_q=4)
    assert_gradients_match(grouped, lambda x: plain(*x.split([4, 2, 2], 2))[0], leaves(place, (2, 70, 8, 64)))


def test_flash_attn_with_kvcache_has_no_gradient(place):
    with pytest.raises(RuntimeError, match="flash_attn_with_kvcache has no gradient"):
        flash_attn.flash_attn_with_kvcache(*qkv(place, 1)).sum().backward()


def test_flashmask_attention(place):
    mask = ColumnMask.causal_documents([30, 100, 20])
    rows, visible = torch.tensor(mask.ranges, device=place).expand(2, -1, -1, -1), torch.from_numpy(mask.to_dense())
    ours = functools.partial(paddle.flashmask_attention, startend_row_indices=rows, causal=True)
    assert_gradients_match(ours, lambda *x: plain(*x, visible=visible)[0], qkv(place, 150))


def test_a_flashmask_window_that_leaves_out_keys_gives_them_gradients_of_zero(place):
    def theirs(q, k, v):
        return plain(q[:, 5:], k[:, :-5], v[:, :-5], window=(15, 0))[0]

    assert_gradients_match(
        lambda *x: paddle.flashmask_attention(*x, window_size=(20, -5))[:, 5:], theirs, qkv(place, 150)
    )
