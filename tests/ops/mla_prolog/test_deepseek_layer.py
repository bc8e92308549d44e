"""A whole attention layer (the prolog, MLA, the value projection) against that of transformers' DeepSeek-V3."""

import functools

import pytest

from rtc_attn import mla_attention, mla_prolog
from tests.support.backends import make_backend, needs_module

SEQUENCES, PROMPT, STEPS, BLOCK_SIZE = 2, 70, 3, 64
SMALL = {"hidden_size": 256, "q_lora_rank": 192, "num_attention_heads": 4, "num_key_value_heads": 4}

# Weights, cache, and the error allowed in the 2-norm of the layer's output. On normal data a rounding costs about 1% in
# int8 and 2.7% in e4m3. With scores of unit variance about nine of them reach the output, and add up in squares.
QUANTISED = [
    ("int8-up", "per-channel", 0.03),
    ("int8", "per-tensor", 0.04),
    ("int8", "packed", 0.04),
    ("mxfp8", "bf16", 0.1),
    ("mxfp8", "per-tensor", 0.1),
    ("e4m3", "packed", 0.1),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    if request.param == "cuda":
        make_backend("torch")
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield Model(torch, request.param)


class Model:
    """DeepSeek-V3's sizes on a GPU, and small ones on the CPU."""

    def __init__(self, torch, device):
        deepseek = needs_module("transformers.models.deepseek_v3.modeling_deepseek_v3")
        self.torch, self.device, length = torch, device, PROMPT + STEPS
        config = deepseek.DeepseekV3Config(**SMALL if device == "cpu" else {}, attn_implementation="eager")
        torch.manual_seed(0)
        with torch.device(device):
            self.layer = layer = deepseek.DeepseekV3Attention(config, 0)
            for weight in layer.parameters():
                weight.normal_(*((1, 0.1) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5)))
                weight.copy_(weight.bfloat16())
            self.x = torch.randn(SEQUENCES, length, config.hidden_size).bfloat16()
            positions, mask = torch.arange(length).expand(SEQUENCES, -1), torch.full((length, length), -1e30).triu(1)
            self.cos, self.sin = deepseek.DeepseekV3RotaryEmbedding(config)(self.x, positions)
            self.table = torch.tensor([[3, 0], [1, 4]], dtype=torch.int32)
        self.slots = self.table.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
        self.exact = layer(self.x.float(), (self.cos.float(), self.sin.float()), mask)[0]
        self.plain = layer.bfloat16()(self.x, (self.cos, self.sin), mask.bfloat16())[0]
        per_head = layer.kv_b_proj.weight.view(config.num_attention_heads, -1, config.kv_lora_rank)
        self.w_uk, self.w_uv = per_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)

    def quantized(self, rows, kind):
        """With a scale for each row, or an exponent for every 32 values."""
        torch, rows = self.torch, rows.float()
        if kind == "mxfp8":
            runs = rows.unflatten(-1, (-1, 32))
            exponents = (runs.abs().amax(-1, keepdim=True) / 448).log2().ceil()
            values = (runs / exponents.exp2()).clamp(-448, 448).flatten(-2).to(torch.float8_e4m3fn)
            return values, (exponents[..., 0] + 127).to(torch.uint8)
        scales = rows.abs().amax(-1, keepdim=True) / (448 if kind == "e4m3" else 127)
        if kind == "e4m3":
            return (rows / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales
        return (rows / scales).round().to(torch.int8), scales

    def weights(self, down, up):
        layer = self.layer
        found = {"w_uk": self.w_uk, "q_gamma": layer.q_a_layernorm.weight, "kv_gamma": layer.kv_a_layernorm.weight}
        linears = {
            "w_dq": (layer.q_a_proj, down),
            "w_dkv": (layer.kv_a_proj_with_mqa, down),
            "w_uq": (layer.q_b_proj, up),
        }
        for name, (linear, kind) in linears.items():
            values = linear.weight
            if kind != "bf16":
                values, scales = self.quantized(values, kind)
                found[f"{name}_scale"] = scales if kind == "mxfp8" else scales.T
            found[name] = (
                values.view(self.torch.uint8 if kind != "bf16" else values.dtype).T.contiguous().view(values.dtype)
            )
        return found

    def cache(self, kind, narrow):
        """Its keywords for both calls, and the prolog's own."""
        torch = self.torch

        def pages(width, dtype):
            return torch.full(
                (5, BLOCK_SIZE, width * dtype.itemsize), 0xFF, dtype=torch.uint8, device=self.device
            ).view(dtype)

        if kind == "packed":
            return {"kv_cache": pages(656, narrow), "kv_format": "ascend_656"}, {}
        if kind == "per-tensor":
            pair = pages(512, narrow), pages(64, torch.bfloat16)
            return {"kv_cache": pair, "k_scale": (5 / 127, None)}, {"q_dtype": narrow}
        if kind == "per-channel":
            scales = torch.linspace(4.5 / 127, 5.5 / 127, 576, device=self.device).view(1, 1, 576)
            return {"kv_cache": pages(576, narrow), "k_scale": scales}, {}
        return {"kv_cache": pages(576, torch.bfloat16)}, {}

    def run(self, weight_kind, cache_kind):
        """A prompt, and then decode steps. On a GPU those replay one graph."""
        torch, down = self.torch, "bf16" if weight_kind == "int8-up" else weight_kind
        weights = self.weights(down, weight_kind.removesuffix("-up"))
        cache, options = self.cache(cache_kind, weights["w_uq"].dtype)

        def forward(x, cos, sin, slots, lengths):
            x, x_scale = (x, None) if down == "bf16" else self.quantized(x, down)
            q, q_scale, _, _ = mla_prolog(
                x, cos=cos, sin=sin, slots=slots, x_scale=x_scale, **weights, **cache, **options
            )
            out = mla_attention(
                q, block_table=self.table, seq_lens=lengths, scale=self.layer.scaling, q_scale=q_scale, **cache
            )
            return self.layer.o_proj(torch.einsum("bshc,hdc->bshd", out, self.w_uv).flatten(2))

        def inputs(start, stop):
            lengths = torch.full((SEQUENCES,), stop, dtype=torch.int32, device=self.device)
            return [*(x[:, start:stop].clone() for x in (self.x, self.cos, self.sin, self.slots)), lengths]

        outs, buffers = [forward(*inputs(0, PROMPT))], inputs(PROMPT, PROMPT + 1)
        step = self.captured(functools.partial(forward, *buffers))
        for position in range(PROMPT, PROMPT + STEPS):
            for buffer, values in zip(buffers, inputs(position, position + 1), strict=True):
                buffer.copy_(values)
            outs.append(step().clone())
        return torch.cat(outs, 1)

    def captured(self, call):
        if self.device == "cpu":
            return call
        graph = self.torch.cuda.CUDAGraph()
        call()
        with self.torch.cuda.graph(graph):
            out = call()
        return lambda: graph.replay() or out

    def errors(self, out):
        """Of the prompt and of the decode steps."""
        parts = zip(out.float().split(PROMPT, 1), self.exact.split(PROMPT, 1), strict=True)
        return [float((got - exact).norm() / exact.norm()) for got, exact in parts]


def test_bf16_is_as_close_to_fp32_as_transformers_is(model):
    for ours, theirs in zip(model.errors(model.run("bf16", "bf16")), model.errors(model.plain), strict=True):
        assert ours <= 1.25 * theirs <= 0.02


@pytest.mark.parametrize(("weights", "cache", "allowed"), QUANTISED)
def test_the_8_bit_modes_stay_within_their_error(model, weights, cache, allowed):
    errors = model.errors(model.run(weights, cache))
    print(errors)
    assert all(error <= allowed for error in errors), errors
