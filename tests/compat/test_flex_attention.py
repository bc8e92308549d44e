"""compat.flex_attention against PyTorch's own in float64, which runs on the CPU with no compiler."""

import functools
import math
import random

import pytest

from tests.support.backends import missing
from tests.support.programs import code_of

try:
    import torch
    from torch.nn.attention import flex_attention as theirs

    from rtc_attn.compat import flex_attention as ours
    from rtc_attn.compat.flex_attention.variants import variant_of
except ImportError:
    torch = None

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


@pytest.fixture(autouse=True)
def _seeded():
    if torch is None:
        missing("PyTorch is not installed")
    torch.manual_seed(0)
    torch.compiler.reset()


def score_mods(on):
    generator = torch.Generator().manual_seed(1)
    slopes, table = (on(torch.rand(shape, generator=generator)) for shape in ((4,), (4, 2200)))
    lowest = torch.tensor(-torch.inf)
    return {
        "none": None,
        "alibi": lambda s, b, h, i, j: s + slopes[h] / 8 * (j - i).clamp(max=0) + torch.exp2(-(h + 1) * 2.0) * b,
        "softcap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
        "relative": lambda s, b, h, i, j: s * table[h, 0] + table[h, i - j].to(s.dtype),
        "where": lambda s, b, h, i, j: torch.where((i % 3 > 0) | (j < 2), s.sigmoid().sub(s).relu(), lowest),
        "methods": lambda s, b, h, i, j: s.where(j != i, 1.0) + torch.div(j - i, 9, rounding_mode="trunc").float() / 99,
    }


def mask_mods(on):
    document, offset = on(torch.arange(1100) // 300), on(torch.tensor(5))

    def causal(b, h, i, j):
        return i >= j

    return {
        "none": None,
        "causal": causal,
        "window": theirs.and_masks(causal, lambda b, h, i, j: i - j <= 20),
        "prefix": theirs.or_masks(causal, lambda b, h, i, j: j < 7 * b + h),
        "documents": lambda b, h, i, j: (document[i] == document[j]) & (offset + i >= j),
    }


def attend(library, names, shape, place, q, k, v, **keywords):
    def on(x):
        return x.to(place)

    mask_mod = mask_mods(on)[names[1]]
    mask = mask_mod and library.create_block_mask(mask_mod, *shape, device=place)
    return library.flex_attention(q, k, v, score_mods(on)[names[0]], mask, enable_gqa=True, **keywords)


def written_out(names, q, k, v):
    """In the dtype of q, with the softmax in at least fp32. PyTorch's own has no backward pass on the CPU."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT * q.shape[3] ** -0.5).to(torch.promote_types(q.dtype, torch.float32))
    indices = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    score_mod, mask_mod = (
        mods(lambda x: x.to(q.device))[n] for mods, n in zip((score_mods, mask_mods), names, strict=True)
    )
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*indices), -torch.inf) if mask_mod else scores
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(is_empty, 0).softmax(-1) * ~is_empty).to(q.dtype) @ v


def with_gradients(function, inputs, d_out):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [x.double().cpu() for x in (out, *torch.autograd.grad(out, inputs, d_out.to(out)))]


@pytest.mark.parametrize("seed", range(18))
def test_random_calls_match_pytorch(place, seed):
    draw, names = random.Random(seed), (list(score_mods(lambda x: x))[seed % 6], list(mask_mods(lambda x: x))[seed % 5])
    batch, kv_heads = draw.choice([1, 2]), draw.choice([1, 2, 4])
    q_len, k_len = draw.choice([(1, 90), (70, 70), (130, 50), (40, 310), *[(1100, 1030)] * 2 * (place == "cuda")])
    shapes = (batch, 4, q_len, 64), *[(draw.choice([1, batch]), kv_heads, k_len, 64)] * 2, (batch, 4, q_len, 64)
    *exact_inputs, d_out = (torch.randn(shape).half().double() for shape in shapes)
    call = functools.partial(attend, ours, names, (batch, 4, q_len, k_len), place)

    exact = with_gradients(functools.partial(written_out, names), exact_inputs, d_out)
    expanded = [x.expand(batch, -1, -1, -1) for x in exact_inputs]
    torch.testing.assert_close(exact[0], attend(theirs, names, (batch, 4, q_len, k_len), "cpu", *expanded))
    inputs = [x.to(place, torch.float16) for x in exact_inputs]
    plain = with_gradients(functools.partial(written_out, names), inputs, d_out)
    for got, wanted, rough in zip(with_gradients(call, inputs, d_out), exact, plain, strict=True):
        assert (got - wanted).abs().max() <= 2 * (rough - wanted).abs().max() + 1e-6


def test_the_lse_and_the_scale_are_pytorchs():
    q, k, v = torch.randn(3, 2, 4, 30, 16, dtype=torch.float64)
    for keywords in ({"return_lse": True}, {"return_aux": theirs.AuxRequest(lse=True)}):
        got, wanted = (
            attend(library, ("softcap", "causal"), (None, None, 30, 30), "cpu", q, k, v, scale=0.5, **keywords)
            for library in (ours, theirs)
        )
        torch.testing.assert_close(got, wanted, check_dtype=False)


def test_a_block_mask_of_pytorchs_hides_its_blocks_too():
    q, k, v = torch.randn(3, 2, 2, 64, 16, dtype=torch.float64)
    counts, indices = torch.ones(1, 1, 4, dtype=torch.int32), torch.arange(4, dtype=torch.int32).view(1, 1, 4, 1)
    mask = theirs.BlockMask.from_kv_blocks(
        counts, indices.repeat(1, 1, 1, 4), BLOCK_SIZE=16, mask_mod=lambda b, h, i, j: i >= j
    )
    wanted = theirs.create_block_mask(lambda b, h, i, j: (i >= j) & (i // 16 == j // 16), None, None, 64, 64, "cpu")
    torch.testing.assert_close(ours.flex_attention(q, k, v, None, mask), theirs.flex_attention(q, k, v, None, wanted))


class Layer(torch.nn.Module if torch else object):
    """Its functions are made inside the graph, and read tensors that are too."""

    def forward(self, q, k, v, lengths):
        slopes, document = torch.exp2(-torch.arange(q.shape[1], device=q.device).float()), lengths.cumsum(1) // 9
        rule = ours.and_masks(lambda b, h, i, j: ~(j > i), lambda b, h, i, j: document[b, i] == document[b][j])
        mask = ours.create_block_mask(rule, None, None, q.shape[2], k.shape[2])
        return ours.flex_attention(q, k, v, lambda s, b, h, i, j: 2 - torch.tanh(-s) + slopes[h] * (j - i), mask)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_one_graph_holds_it_with_its_gradients(place, how):
    q, k, v, d_out = torch.randn(4, 2, 4, 40, 64, device=place).half()
    lengths, inputs = (
        torch.ones(2, 40, dtype=torch.int64, device=place),
        [x.clone().requires_grad_() for x in (q, k, v)],
    )
    if how == "compile":
        graph = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(Layer(), (*inputs, lengths)).module()
    for factor in (1, 2):
        got, wanted = (with_gradients(lambda *x, f=f: f(*x, factor * lengths), inputs, d_out) for f in (graph, Layer()))  # noqa: B023
        torch.testing.assert_close(got, wanted, rtol=2**-10, atol=2**-10)


def test_one_compiled_graph_serves_any_number_of_keys():
    def step(q, k):
        return ours.flex_attention(q, k, k, lambda s, b, h, i, j: s - abs(i - j) / 4)

    compiled, q = torch.compile(step, fullgraph=True, dynamic=True, backend="eager"), torch.randn(2, 4, 3, 16)
    for keys, stance in ((10, "default"), (29, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            k = torch.randn(2, 4, keys, 16)
            torch.testing.assert_close(compiled(q, k), step(q, k))


@pytest.mark.parametrize(
    "rule",
    [lambda i, j: not j, lambda i, j: i > j and j > 2, lambda i, j: (j.clamp_(max=3), j)[1], lambda i, j: j.data],
    ids=["not", "and", "in place", "data"],
)
def test_a_compiled_graph_refuses_what_an_eager_call_does(rule):
    def step(q):
        return ours.flex_attention(q, q, q, lambda s, b, h, i, j: s + rule(i, j))

    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(step, fullgraph=True, backend="eager")(torch.randn(1, 2, 8, 16))


def test_t5_buckets_and_fractional_bounds_round_as_in_pytorch():
    q, k, v = torch.randn(3, 1, 2, 140, 16)
    table = torch.randn(17)

    def t5(s, b, h, i, j):
        return s + table[8 + (torch.log((i - j).clamp(8, 128).float() / 8) / math.log(16) * 8).long()]

    got, wanted = (
        library.flex_attention(
            q, k, v, t5, library.create_block_mask(lambda b, h, i, j: (j <= i * 0.7) * (j >= 0), 1, 1, 140, 140, "cpu")
        )
        for library in (ours, theirs)
    )
    torch.testing.assert_close(got, wanted)


def test_a_slope_of_zero_cancels_an_infinite_one():
    def rule(s, *_):
        return s.relu().sqrt()

    *inputs, d_out = torch.randn(4, 1, 2, 9, 16, dtype=torch.float64)
    got = with_gradients(lambda *x: ours.flex_attention(*x, rule), inputs, d_out)
    torch.testing.assert_close(
        got, with_gradients(lambda q, k, v: rule(q @ k.mT / 4).softmax(-1) @ v, inputs, d_out), atol=1e-5, rtol=1e-5
    )


def test_an_offset_that_changes_needs_no_new_kernel_or_graph():
    def rules(offset):
        def mask_mod(b, h, i, j):
            is_visible = i + offset >= j
            is_visible &= j % 3 != 1
            return is_visible

        return mask_mod

    def step(q, mask_mod):
        return ours.flex_attention(q, q, q, None, ours.create_block_mask(mask_mod, 1, 1, 12, 12))

    q, compiled = torch.randn(1, 2, 12, 16), torch.compile(step, fullgraph=True, backend="eager")
    assert len({code_of(variant_of(None, rules(offset), q, q)) for offset in (2, 3, 700)}) == 1
    for offset in (2, 3, 4):
        with torch.compiler.set_stance("fail_on_recompile" if offset == 4 else "default"):
            got = compiled(q, rules(offset))
        wanted = torch.nn.functional.scaled_dot_product_attention(
            q, q, q, rules(offset)(0, 0, *torch.meshgrid(*[torch.arange(12)] * 2, indexing="ij"))
        )
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(step(q, rules(offset)), wanted)


def test_autocast_lowers_fp32(place):
    q = torch.randn(1, 2, 8, 64, device=place)
    with torch.autocast(place, torch.float16):
        got = ours.flex_attention(q, q, q)
    torch.testing.assert_close(got, ours.flex_attention(*[q.half()] * 3))


def test_a_tensor_that_a_function_reads_has_no_gradient():
    q, bias = torch.randn(1, 2, 8, 16), torch.randn(8, requires_grad=True)
    out = ours.flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j])
    with pytest.raises(RuntimeError, match=r"no gradient with respect to variant\.captured0"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"key": x[:, :1], "value": x[:, :1]}, ValueError, "key has 1 heads .* enable_gqa"),
        (lambda x: {"value": x[0]}, ValueError, r"value has the shape \[2, 8, 16\]"),
        (lambda x: {"key": x.numpy()}, TypeError, "key is a ndarray"),
        (lambda x: {"block_mask": x}, TypeError, "block_mask is a Tensor"),
        (lambda x: {"block_mask": ours.create_block_mask(ours.noop_mask, 1, 1, 8, 9)}, ValueError, "was made for"),
        (lambda x: {"score_mod": "score"}, TypeError, "score_mod is a str"),
        (lambda x: {"score_mod": lambda s, b, h, i, j: s if i else 0}, TypeError, "s if i else 0"),
        (lambda x: {"score_mod": lambda s, b, h, i, j: torch.erf(s)}, TypeError, r"(?s)erf is not among.*torch\.erf"),
        (lambda x: {"return_aux": theirs.AuxRequest(max_scores=True)}, ValueError, "only for lse"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    x = torch.zeros(1, 2, 8, 16)
    with pytest.raises(error, match=message):
        ours.flex_attention(**{"query": x, "key": x, "value": x} | change(x))
