"""FlashAttention's calls under torch.compile(fullgraph=True) and torch.export, against the same calls outside them."""

import pytest

from rtc_attn.compat import flash_attn as version_3
from rtc_attn.compat import flash_attn_2 as version_2
from rtc_attn.compat.flash_attn_2.bert_padding import pad_input, unpad_input
from tests.support.backends import make_backend

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda":
        make_backend("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def normal(place, *shape):
    return torch.randn(shape, device=place).half()


def training_2(qkv, starts):
    (q, k, v), kv, tokens = qkv.unbind(2), qkv[:, :, 1:], qkv.flatten(0, 1)
    lengths, same = (starts, starts, qkv.shape[1], qkv.shape[1]), {"deterministic": True}
    slopes = torch.arange(4, device=qkv.device) / 8
    return (
        *version_2.flash_attn_func(q, k, v, 0.0, None, True, [3, 0], 0.0, slopes, True, True)[:2],
        version_2.flash_attn_kvpacked_func(q, kv, softcap=1.5, **same),
        version_2.flash_attn_qkvpacked_func(qkv, 0.25, **same),
        version_2.flash_attn_varlen_func(*tokens.unbind(1), *lengths, **same),
        version_2.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], *lengths, **same),
        version_2.flash_attn_varlen_qkvpacked_func(tokens, starts, qkv.shape[1], causal=True, **same),
    )


def training_3(qkv, starts):
    lengths, same = (starts, starts, qkv.shape[1], qkv.shape[1]), {"deterministic": True}
    return (
        *version_3.flash_attn_func(*qkv.unbind(2), 0.3, True, return_attn_probs=True, **same),
        version_3.flash_attn_qkvpacked_func(qkv, window_size=(3, 1), **same),
        version_3.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), *lengths, None, None, **same),
    )


def training_inputs(place, tokens):
    return normal(place, 2, tokens, 3, 4, 64), torch.tensor([0, tokens, 2 * tokens], device=place)


def serving(q, k_cache, v_cache, angles, table, starts, length):
    new, rotary = q[:, :, :2], {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    metadata = version_3.get_scheduler_metadata(2, 1, 32, 4, 2, 64, table[:, 0])
    first = version_2.flash_attn_with_kvcache(q, k_cache, v_cache, new, -new, **rotary, cache_seqlens=length)
    second, lse, *_ = version_3.flash_attn_with_kvcache(
        q, k_cache, v_cache, -new, new, cache_seqlens=length + 1, page_table=table, return_softmax_lse=True
    )
    third = version_2.flash_attn_varlen_func(q[:, 0], k_cache, v_cache, starts, 9 * starts, 1, 9, block_table=table)
    lses = torch.stack([lse, -lse]).transpose(2, 3)
    return *version_3.flash_attn_combine(torch.stack([first, second]).float(), lses), third, metadata


def serving_inputs(place):
    indices = (torch.tensor(x, device=place) for x in ([[1], [0]], [0, 1, 2]))
    return normal(place, 2, 1, 4, 64), *(normal(place, 2, 32, 2, 64) for _ in "kv"), normal(place, 32, 16), *indices


def padded(qkv, mask):
    """The numbers of tokens depend on the data, and a trace cannot know that those of q and kv are equal."""
    (q, indices, starts, longest, _), (k, *_), (v, *_) = (unpad_input(x, mask) for x in qkv.unbind(2))
    out = version_2.flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, deterministic=True)
    return (pad_input(out, indices, *mask.shape),)


def outcome(function, inputs, differentiates):
    """The results, the inputs afterwards, and the gradient of the first input."""
    inputs = [x.clone() if torch.is_tensor(x) else x for x in inputs]
    inputs[0].requires_grad_(differentiates)
    torch.manual_seed(1)
    results = function(*inputs)
    if differentiates:
        torch.autograd.backward(results, [torch.randn(x.shape).to(x) for x in results])
    return *results, *inputs, inputs[0].grad


def assert_same(traced, function, inputs, differentiates=True):
    got, expected = (outcome(f, inputs, differentiates) for f in (traced, function))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def exported(function, inputs, dynamic_shapes=None):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return torch.export.export(Model(), inputs, dynamic_shapes=dynamic_shapes and (dynamic_shapes,)).module()


@pytest.mark.parametrize("step", [training_2, training_3])
def test_compiled_training(place, step):
    assert_same(compiled(step), step, training_inputs(place, 9))


@pytest.mark.parametrize("step", [training_2, training_3])
def test_an_exported_program_trains_on_other_lengths(place, step):
    program = exported(step, training_inputs(place, 9), ({1: torch.export.Dim.DYNAMIC}, None))
    assert_same(program, step, training_inputs(place, 21))


def test_compiled_serving_is_not_traced_again_as_the_length_grows(place):
    step = compiled(serving)
    for length, stance in ((5, "default"), (6, "default"), (20, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same(step, serving, (*serving_inputs(place), length), differentiates=False)
    with pytest.raises(ValueError, match="cache_seqlens is 32, with 1 new keys to follow"):
        step(*serving_inputs(place), 32)


def test_exported_serving(place):
    inputs = (*serving_inputs(place), 5)
    assert_same(exported(serving, inputs), serving, inputs, differentiates=False)


@pytest.mark.parametrize("trace", [lambda function, _: compiled(function), exported], ids=["compiled", "exported"])
def test_token_counts_that_depend_on_a_mask(place, trace):
    qkv, masks = normal(place, 2, 9, 3, 4, 64), torch.rand(2, 2, 9, device=place) < 0.7
    traced = trace(padded, (qkv, masks[0]))
    for mask in masks:
        assert_same(traced, padded, (qkv, mask))


def test_a_scalar_that_is_a_tensor_is_read_between_graphs():
    def step(q, scale):
        return (version_2.flash_attn_func(q, q, q, softmax_scale=scale),)

    inputs = normal("cpu", 1, 3, 2, 64), torch.tensor(0.3)
    with pytest.raises(TypeError, match=r"softmax_scale is an array .* it needs Python numbers"):
        exported(step, inputs)
    assert_same(torch.compile(step, backend="eager"), step, inputs)
