"""pytest checks of single vLLM layers against the oracle, for what no small model has, on a GPU if there is one."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, CrossAttention
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.utils import clear_layer_kv_caches

from rtc_attn.integrations.vllm.backend import RtcAttentionBackend
from rtc_attn.integrations.vllm.mla import RtcMlaBackend
from tests.support import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, DIM, BLOCK, WIDTH, PADDING = 4, 2, 128, 16, 12, 3  # PADDING rows of q belong to no request
LENGTHS = (150, 1, 37, 90)
PROMPTS, DECODES = (100, 1, 3, 90), (1, 1, 1, 1)


@pytest.fixture(autouse=True)
def config(monkeypatch):
    if DEVICE == "cpu":
        hopper = SimpleNamespace(is_cuda=lambda: True, is_device_capability=lambda capability: capability == 90)
        monkeypatch.setattr("rtc_attn.integrations.vllm.backend.current_platform", hopper)
    load_general_plugins()
    config = VllmConfig()
    config.attention_config.backend = AttentionBackendEnum["RTC_ATTN"]
    torch.set_default_dtype(torch.bfloat16)
    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.no_grad():
        yield config


def real(x):
    return x.double().cpu().numpy()


class Layer:
    """A layer with its builder, a cache full of NaN, and each request's q, k and v."""

    def __init__(self, config, kv_cache_dtype="bfloat16", v_dim=DIM, **keywords):
        config.cache_config.cache_dtype, config.cache_config.block_size = kv_cache_dtype, BLOCK
        with torch.device(DEVICE):
            self.module = Attention(
                HEADS, DIM, 0.1, KV_HEADS, cache_config=config.cache_config, prefix="0", head_size_v=v_dim, **keywords
            )
            self.table = torch.randperm(len(LENGTHS) * WIDTH).view(-1, WIDTH).int()
            shapes = (HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, v_dim)
            self.q, self.k, self.v = ([torch.randn(n, *shape) for n in LENGTHS] for shape in shapes)
        self.builder = RtcAttentionBackend.get_builder_cls()(None, ["0"], config, DEVICE)
        self.cache = torch.empty(0)
        if layer_config := self.module.get_kv_cache_config(config):
            spec = RtcAttentionBackend.customize_spec(layer_config.spec)
            shape = len(LENGTHS) * WIDTH, BLOCK, KV_HEADS, spec.state_content_size_bytes
            self.cache = torch.full(shape, 255, dtype=torch.uint8, device=DEVICE).view(spec.dtype).transpose(1, 2)
        self.module.impl.do_kv_cache_update(self.module, padded(self.k), padded(self.v), self.cache, self.slots())

    def slots(self):
        every = (self.table[..., None] * BLOCK + torch.arange(BLOCK, device=DEVICE)).flatten(1)
        return torch.cat([row[:length] for row, length in zip(every, LENGTHS, strict=True)])

    def step(self, q_lens, **members):
        """Each request's output."""
        starts, lengths = torch.tensor([0, *np.cumsum(q_lens)], dtype=torch.int32), torch.tensor(LENGTHS).int()
        sizes = {"num_reqs": 4, "num_actual_tokens": sum(q_lens), "max_query_len": max(q_lens), "max_seq_len": 150}
        common = CommonAttentionMetadata(
            starts.to(DEVICE),
            starts,
            lengths.to(DEVICE),
            block_table_tensor=self.table,
            slot_mapping=None,
            seq_lens_cpu_upper_bound=lengths,
            **sizes | members,
        )
        q, more = padded([x[-n:] for x, n in zip(self.q, q_lens, strict=True)]), {}
        out = torch.full((len(q), *self.q[0].shape[1:-1], self.v[0].shape[-1]), torch.nan, device=DEVICE)
        if self.module.query_quant:
            q, more = (q / self.module._q_scale).to(torch.float8_e4m3fn), {"unquantized_query": q}
        arrays = q, padded(self.k), padded(self.v), self.cache
        self.module.impl.forward(self.module, *arrays, self.builder.build(0, common), out, **more)
        assert not out[sum(q_lens) :].any()
        return out[: sum(q_lens)].split(q_lens)

    def expected(self, request, q_len, weight_dtype=None, **keywords):
        q, k, v = real(self.q[request][-q_len:]), real(self.k[request]), real(self.v[request])
        return oracle.attend(q, k, v, weight_dtype, scale=0.1, **keywords)[0]

    def assert_attends(self, outs, masks=None, **keywords):
        for request, out in enumerate(outs):
            keywords |= {"mask": masks[request]} if masks else {}
            exact, plain = (self.expected(request, len(out), dtype, **keywords) for dtype in (None, oracle.BF16))
            oracle.assert_as_good_as_plain(real(out), exact, plain.astype(oracle.BF16))


def padded(per_request):
    return torch.cat([*per_request, torch.full_like(per_request[0][:PADDING], torch.nan)])


steps = pytest.mark.parametrize("q_lens", [PROMPTS, DECODES], ids=["prompts", "decodes"])


@steps
def test_sinks_that_are_loaded_after_the_layer_is_made(config, q_lens):
    sinks = torch.nn.Parameter(torch.zeros(HEADS, device=DEVICE), requires_grad=False)
    layer = Layer(config, sinks=sinks, per_layer_sliding_window=20)
    sinks.uniform_(0, 4)
    layer.assert_attends(layer.step(q_lens), sinks=real(sinks), window=(19, 0))


@steps
def test_alibi_a_softcap_and_narrower_values(config, q_lens):
    slopes = [0.5, 0.25, 0.125, 0.0625]
    layer = Layer(config, v_dim=64, alibi_slopes=slopes, logits_soft_cap=3.0)
    layer.assert_attends(layer.step(q_lens), alibi_slopes=slopes, softcap=3.0)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("attn_type", "q_lens"), [("decoder", PROMPTS), ("encoder_only", LENGTHS)])
def test_bidirectional_attention(config, attn_type, q_lens, window):
    layer = Layer(config, attn_type=attn_type, per_layer_sliding_window=window)
    layer.assert_attends(layer.step(q_lens, causal=False), causal=False, window=window and (window - 1, window - 1))


@steps
@pytest.mark.parametrize(
    ("kv_cache_dtype", "allowed"),
    [("fp8", 0.07), ("fp8_e5m2", 0.1), ("fp8_per_token_head", 0.05), ("int8_per_token_head", 0.015), ("nvfp4", 0.2)],
)
def test_a_quantised_cache_costs_only_its_rounding(config, q_lens, kv_cache_dtype, allowed):
    """A value has 3, 2, 7 or 1 bits of precision. An "fp8" cache also gets an FP8 q."""
    layer = Layer(config, kv_cache_dtype)
    module = layer.module
    module._q_scale.fill_(0.25), module._v_scale.fill_(0.125)
    module._k_scale = torch.tensor([0.5, 0.03], dtype=torch.float32, device=DEVICE)  # one per head
    module.impl.do_kv_cache_update(module, padded(layer.k), padded(layer.v), layer.cache, layer.slots())
    for request, out in enumerate(layer.step(q_lens)):
        exact = layer.expected(request, len(out))
        assert np.linalg.norm(real(out) - exact) < allowed * np.linalg.norm(exact)


@pytest.mark.parametrize(("window", "clamps"), [(None, False), (64, False), (8, False), (8, True)])
def test_the_tokens_of_an_image_see_each_other(config, window, clamps):
    spans = {0: [(3, 20), (40, 70), (100, 160)], 2: [(2, 9)], 3: [(0, 30), (31, 44), (60, 60)]}  # both ends count
    layer = Layer(config, per_layer_sliding_window=window, mm_prefix_clamp_sliding_window=clamps)
    masks = []
    for request, (length, q_len) in enumerate(zip(LENGTHS, PROMPTS, strict=True)):
        i, j = np.ogrid[length - q_len : length, :length]
        is_near = i - j < (window or length)
        visible = is_near & (j <= i)
        for first, last in spans.get(request, []):
            visible |= (first <= i) & (i <= last) & (first <= j) & (j <= last) & (is_near | (not clamps))
        masks.append(np.broadcast_to(visible, (HEADS, q_len, length)))
    layer.assert_attends(layer.step(PROMPTS, mm_req_doc_ranges=spans), masks, causal=False)


@pytest.mark.parametrize("kv_cache_dtype", ["bfloat16", "fp8"])
def test_batch_invariance(config, monkeypatch, kv_cache_dtype):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match=r"VLLM_BATCH_INVARIANT is set.*--no-enable-chunked-prefill"):
        Layer(config)
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = False
    layer = Layer(config, kv_cache_dtype)
    among_decodes, among_prompts = layer.step(DECODES), layer.step((1, 1, 37, 90))
    assert torch.equal(among_decodes[0], among_prompts[0])
    assert torch.equal(among_prompts[3], layer.step((150, 1, 1, 90))[3])


def test_batch_invariance_refuses_speculative_tokens_with_mla(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = False
    config.model_config = SimpleNamespace(is_diffusion=False, use_mla=True)
    config.speculative_config = SimpleNamespace(num_speculative_tokens=2)
    with pytest.raises(ValueError, match="Leave out --speculative-config"):
        RtcMlaBackend.get_impl_cls()()


def test_a_long_image_changes_no_bit_of_another_request(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = False
    layer, short = Layer(config, per_layer_sliding_window=40), {3: [(20, 55)]}
    alone, beside = (layer.step(PROMPTS, mm_req_doc_ranges=spans) for spans in (short, short | {0: [(60, 140)]}))
    assert torch.equal(alone[3], beside[3])


def test_cross_attention_keeps_a_16_bit_query(config):
    config.cache_config.cache_dtype = "fp8"
    assert CrossAttention(HEADS, DIM, 0.1, cache_config=config.cache_config, prefix="0").query_quant is None


def test_a_layer_lets_go_of_a_cache_that_vllm_frees(config):
    layer = Layer(config)
    memory = StorageWeakRef(layer.cache.untyped_storage())
    clear_layer_kv_caches([layer.module])
    del layer.cache
    assert memory.expired()


def test_a_layer_with_an_unknown_feature_is_refused(config):
    with pytest.raises(ValueError, match="cannot serve an attention layer with dual_chunk_attention_config"):
        Layer(config, dual_chunk_attention_config={"chunk_size": 8})


@pytest.mark.parametrize(("model", "name"), [({"is_diffusion": True}, "diffusion"), ({"rswa_window": 8}, "R-SWA")])
def test_a_model_that_it_cannot_serve_is_refused(config, model, name):
    config.model_config = SimpleNamespace(**{"is_diffusion": False} | model)
    with pytest.raises(ValueError, match=f"rtc-attn cannot serve {name}"):
        RtcAttentionBackend.get_impl_cls()(HEADS, DIM, 0.1, KV_HEADS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": torch.float32}, "dtype not supported"),
        ({"head_size": 100}, "head_size"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "a cache in fp8 needs a multiple of 16"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype"),
        ({"device_capability": DeviceCapability(7, 0)}, "compute capability"),
        ({"use_dcp": True}, "DCP"),
        ({"use_mla": True, "head_size": 576, "use_sparse": True}, "sparse"),
        ({"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
        ({"use_mla": True, "head_size": 576, "has_sliding_window": True}, "sliding window"),
        ({"use_mla": True, "head_size": 576, "use_pcp": True}, "PCP"),
    ],
)
def test_vllm_is_told_why_a_configuration_is_not_served(change, reason):
    flags = dict.fromkeys(("use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"), False)
    layer = {"head_size": DIM, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16, **flags}
    asked = layer | {"attn_type": "decoder", "device_capability": DeviceCapability(9, 0)} | change
    (given,) = (RtcMlaBackend if asked["use_mla"] else RtcAttentionBackend).validate_configuration(**asked)
    assert reason in given


def test_registering_loads_no_back_end_and_leaves_another_plugin_its_name():
    code = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends, register_backend
register_backend(backends.CUSTOM, "theirs.Backend")
load_general_plugins()
assert backends.CUSTOM.get_path() == "theirs.Backend"
assert backends.RTC_ATTN.get_path() == "rtc_attn.integrations.vllm.Backend"
ours = {name for name in sys.modules if name.startswith(("rtc_attn", "cupy"))}
assert ours == {"rtc_attn", "rtc_attn.integrations", "rtc_attn.integrations.vllm"}, ours
"""
    subprocess.run([sys.executable, "-c", code], check=True)
