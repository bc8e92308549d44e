"""PyTorch's own attention calls after `activate_flash_attention_impl("rtc_attn")`.

Without a GPU, the GPU's operators are registered for CPU tensors. They then pass through the real dispatcher, schemas
and autograd formulas.
"""

import copy
import importlib
import warnings

import pytest

from rtc_attn.runtime.operation import Operation
from tests.support.backends import needs_module
from tests.support.sdpa_cases import PLACES, assert_matches, leaves, torch_on, upstream, with_gradients

try:
    import torch
    from torch.nn import attention as registry
    from torch.nn.functional import scaled_dot_product_attention
except ImportError:
    torch = None  # and the fixture `place` ends each test
else:
    from rtc_attn.compat.sdpa import aten, flash_impl

BOTH_PASSES = ["attention", "attention_backward"]
on_cpu = pytest.mark.parametrize("place", PLACES[:1], indirect=True)


@pytest.fixture(params=PLACES, autouse=True)
def place(request):
    torch_on(request.param)
    if not hasattr(registry, "restore_flash_attention_impl"):
        pytest.skip("this PyTorch cannot activate and restore a flash attention implementation")
    if request.param == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("PyTorch never picks its flash back end on this GPU")
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The names of our operations that have run."""
    names, call = [], Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda self, *given: names.append(self.name) or call(self, *given))
    return names


@pytest.fixture
def activated(place, monkeypatch):
    monkeypatch.setitem(aten.OPERATORS, "CPU", aten.OPERATORS["CPU"] | aten.OPERATORS["CUDA"])
    registry.activate_flash_attention_impl("rtc_attn")
    yield
    registry.restore_flash_attention_impl()


def qkv(place, q_len=20, k_len=30, head_dim=64):
    return leaves(place, (2, 4, q_len, head_dim), (2, 2, k_len, head_dim), (2, 2, k_len, head_dim))


def lower_right(query, key, value, left=10**6, **keywords):
    q_len, k_len = query.shape[-2], key.shape[-2]
    visible = torch.ones(q_len, k_len, dtype=torch.bool, device=query.device).tril(k_len - q_len)
    return upstream(query, key, value, visible.triu(k_len - q_len - left), enable_gqa=True, **keywords)


def test_importing_activates_nothing_and_restoring_undoes_everything(place, calls):
    def state():
        calls.clear()
        with_gradients(lambda *x: scaled_dot_product_attention(*x, enable_gqa=True), qkv(place))
        return registry.current_flash_attention_impl(), torch.backends.cuda.cudnn_sdp_enabled(), [*calls]

    assert "rtc_attn" in registry.list_flash_attention_impls()
    assert state() == (None, True, [])
    try:
        for _ in range(2):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                registry.activate_flash_attention_impl("rtc_attn")
            assert state() == ("rtc_attn", False, BOTH_PASSES)
    finally:
        registry.restore_flash_attention_impl()
    assert state() == (None, True, [])


@on_cpu
def test_the_module_loads_on_a_pytorch_without_the_registry(monkeypatch):
    monkeypatch.setattr(registry._registry, "_FLASH_ATTENTION_IMPLS", {})
    monkeypatch.delattr(registry, "register_flash_attention_impl")
    importlib.reload(importlib.import_module(flash_impl.__package__))
    assert registry.list_flash_attention_impls() == []


@pytest.mark.parametrize(("k_len", "head_dim", "is_causal"), [(30, 64, False), (20, 64, True), (20, 60, True)])
def test_pytorchs_own_call_gets_our_kernels(place, activated, calls, k_len, head_dim, is_causal):
    assert_matches(scaled_dot_product_attention, qkv(place, 20, k_len, head_dim), is_causal=is_causal, enable_gqa=True)
    assert calls == BOTH_PASSES


@on_cpu
@pytest.mark.parametrize("k_len", [9, 30])
def test_the_cpus_operator_takes_masks_and_starts_the_causal_rule_at_the_top_left(activated, calls, k_len):
    tensors, mask = [x.double() for x in qkv("cpu", 20, k_len)], torch.rand(20, k_len) < 0.7
    mask[3] = False
    assert_matches(scaled_dot_product_attention, tensors, is_causal=True, scale=0.3, enable_gqa=True)
    assert_matches(scaled_dot_product_attention, [*tensors, mask], enable_gqa=True)
    assert calls == 2 * BOTH_PASSES


def test_the_gpus_operator_starts_the_causal_rule_at_the_bottom_right(place, activated):
    operator, (query, key, value) = torch.ops.aten._scaled_dot_product_flash_attention, qkv(place)
    assert_matches(
        lambda *x, scale: operator(*x, 0.0, True, scale=scale)[0], [query, key, value], lower_right, scale=0.3
    )
    scores = query.double() @ key.double().repeat_interleave(2, 1).mT / 8
    torch.testing.assert_close(operator(query, key, value)[1], scores.logsumexp(-1).float())


def test_the_rng_state_carries_the_pattern_of_dropout_to_the_backward_pass(place, activated):
    def dropped(*tensors, seed=5):
        torch.manual_seed(seed)
        return torch.ops.aten._scaled_dot_product_flash_attention(*tensors, 0.25)[0]

    query, key, value = leaves(place, (2, 4, 40, 64), (2, 4, 64, 64), (2, 4, 64, 64))
    kept, other = (dropped(query, key, torch.eye(64).to(key).expand_as(key), seed=seed) != 0 for seed in (5, 6))
    assert 0.73 < kept.float().mean() < 0.77
    assert not torch.equal(kept, other)
    assert_matches(dropped, [query, key, value], lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * kept / 0.75) @ v)


def test_varlen_attention_with_a_window(place, activated, calls):
    starts = [torch.tensor(x, dtype=torch.int32, device=place) for x in ([0, 7, 40], [0, 20, 70])]

    def ours(*tensors):
        window = {"window_size_left": 9, "window_size_right": -1}
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*tensors, *starts, 33, 50, 0.0, True, False, **window)
        assert lse.shape == (4, 40)
        return out

    def theirs(q, k, v):
        sequences = zip(q.split([7, 33]), k.split([20, 50]), v.split([20, 50]), strict=True)
        return torch.cat([lower_right(*(x.transpose(0, 1) for x in one), left=9) for one in sequences], 1).transpose(
            0, 1
        )

    assert_matches(ours, leaves(place, (40, 4, 64), (70, 2, 64), (70, 2, 64)), theirs)
    assert calls == BOTH_PASSES


def test_varlen_attn_writes_attention_over_pages_into_out(place, activated, calls):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("this PyTorch has no paged varlen attention")
    q, k, v = (x.detach() for x in leaves(place, (9, 4, 64), (4, 16, 2, 64), (4, 16, 2, 64)))
    starts, lengths, table = (torch.tensor(x, dtype=torch.int32, device=place) for x in ([0, 9], [20], [[3, 1]]))
    out = torch.full_like(q, torch.nan)
    keywords = {"seqused_k": lengths, "block_table": table, "enable_gqa": True, "window_size": (-1, 0)}
    varlen.varlen_attn_out(out, q, k, v, starts, None, 9, 20, **keywords)
    keys, values = (x[table[0]].flatten(0, 1)[:20] for x in (k, v))
    exact = lower_right(*(x.transpose(0, 1).double() for x in (q, keys, values))).transpose(0, 1)
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=2**-9)  # one step of fp16 at the largest value
    assert calls == ["paged_attention"]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_results_are_laid_out_as_compiled_graphs_expect(place, activated, order):
    """For tensors whose batch, head and token axes lie in memory in any order."""

    def layouts(device):
        ops = torch.ops.aten
        q, k = (torch.empty_permuted((2, 4, n, 64), (*order, 3), dtype=torch.half, device=device) for n in (20, 30))
        out, lse, _, _, _, _, rng_state, unused, debug = ops._scaled_dot_product_flash_attention(
            q.zero_(), k.zero_(), k
        )
        results = [out, lse, rng_state, unused, debug]
        results += ops._scaled_dot_product_flash_attention_backward(
            out, q, k, k, out, lse, None, None, 20, 30, 0.0, False, rng_state, unused
        )
        if place == "cpu":
            results += (pair := ops._scaled_dot_product_flash_attention_for_cpu(q, k, k))
            results += ops._scaled_dot_product_flash_attention_for_cpu_backward(out, q, k, k, *pair, 0.0, False)
        return [(x.shape, x.stride(), x.dtype) for x in results]

    assert layouts(place) == layouts("meta")


def test_a_compiled_graph_gets_our_kernels(place, activated, calls):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: scaled_dot_product_attention(*x, enable_gqa=True), backend="aot_eager")
    assert_matches(compiled, qkv(place), lambda *x: upstream(*x, enable_gqa=True))
    assert calls == BOTH_PASSES


def test_what_the_operators_cannot_do_is_refused_by_name(place, activated):
    q, forward = leaves(place, (1, 5, 2, 64))[0].detach(), torch.ops.aten._flash_attention_forward
    with pytest.raises(ValueError, match="return_debug_mask is True"):
        forward(q, q, q, None, None, 5, 5, 0.0, False, True)
    with pytest.raises(ValueError, match="alibi_slopes was given"):
        forward(q, q, q, None, None, 5, 5, 0.0, False, False, alibi_slopes=torch.ones(2, device=place))
    with pytest.raises(ValueError, match=r"dropout_p is 0\.5; this operator cannot keep a seed"):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q.cpu(), q.cpu(), q.cpu(), 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_diffusers_model_trains_on_our_kernels(place, calls):
    """Against itself in float64, on PyTorch's kernels. Its block has self-attention and cross attention."""
    diffusers = needs_module("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "cross_attention_dim": 32, "norm_num_groups": 2}
    model = diffusers.Transformer2DModel(in_channels=4, num_layers=1, **sizes).to(place).half()
    models = {torch.float16: model, torch.float64: copy.deepcopy(model).double()}

    def denoise(image, text):
        return models[image.dtype](image, encoder_hidden_states=text).sample

    def on_our_kernels(*tensors):
        registry.activate_flash_attention_impl("rtc_attn")
        return denoise(*tensors)

    def on_their_kernels(*tensors):
        registry.restore_flash_attention_impl(_raise_warn=False)
        return denoise(*tensors)

    try:
        assert_matches(on_our_kernels, leaves(place, (2, 4, 6, 6), (2, 7, 32)), on_their_kernels)
    finally:
        registry.restore_flash_attention_impl(_raise_warn=False)
    assert calls == ["attention"] * 2 + ["attention_backward"] * 2
