"""scaled_dot_product_attention against PyTorch's own: eager, compiled and exported."""

import io

import pytest

from rtc_attn import attention
from tests.support.sdpa_cases import PLACES, assert_matches, leaves, random_call, torch_on, upstream, with_gradients

try:
    import torch
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left
except ImportError:
    torch = None  # and the fixture `place` ends each test
else:
    from rtc_attn.compat.sdpa import scaled_dot_product_attention as sdpa

on_cpu = pytest.mark.parametrize("place", PLACES[:1], indirect=True)


@pytest.fixture(params=PLACES, autouse=True)
def place(request):
    torch_on(request.param)
    return request.param


@pytest.fixture
def passed_on(monkeypatch):
    """The arrays and the keywords of the latest call of `attention`."""
    call = {}

    def spy(q, k, v, **keywords):
        call.update(keywords, q=q, k=k, v=v)
        return attention(q, k, v, **keywords)

    monkeypatch.setattr("rtc_attn.compat.sdpa.operation.attention", spy)
    return call


def qkv(place, q_len=20, k_len=30, **more):
    return leaves(place, (2, 4, q_len, 64), (2, 4, k_len, 64), (2, 4, k_len, 64), **more)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_call(place, seed):
    dtypes = [torch.float16, torch.bfloat16] if place == "cuda" else [torch.float64, torch.float64, torch.bfloat16]
    tensors, keywords = random_call(seed, place, dtypes[seed % len(dtypes)])
    assert_matches(sdpa, tensors, **keywords)


@pytest.mark.parametrize("lengths", [(20, 30), (30, 20), (20, 20)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_rules_take_no_dense_mask_and_combine_with_one(place, lengths, passed_on):
    tensors, ones = qkv(place, *lengths), torch.ones(lengths, dtype=torch.bool, device=place)
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, lengths[1] - lengths[0])):
        bias = make(*lengths)
        assert_matches(lambda *x, bias=bias: sdpa(*x[:3], bias), [*tensors, ones.tril(diagonal)])
        assert not {"mask", "bias"} & passed_on.keys()
    hidden = ~ones.tril()
    tensors += leaves(place, lengths)
    assert_matches(
        lambda *x: sdpa(*x, is_causal=True), tensors, lambda *x: upstream(*x[:3], x[3].masked_fill(hidden, -torch.inf))
    )


def test_a_row_of_the_most_negative_float_gets_the_mean_of_the_values(place):
    mask = torch.zeros(20, 30, dtype=torch.bfloat16, device=place)
    mask[3] = mask[:, 20:] = torch.finfo(torch.bfloat16).min
    assert_matches(sdpa, [*qkv(place, dtype="bfloat16"), mask])


def test_broadcast_tensors_are_passed_on_as_views_and_the_result_suits_the_usual_transpose(place, passed_on):
    query, key, value, mask = leaves(place, (2, 3, 4, 20, 64), (2, 30, 64), (1, 1, 30, 64), (4, 1, 30))
    out = sdpa(query, key, value, mask, enable_gqa=True)
    for name, x in {"q": query, "k": key, "v": value, "bias": mask}.items():
        assert passed_on[name].data_ptr() == x.data_ptr()
    assert (passed_on["k"].shape, passed_on["bias"].shape) == ((6, 30, 2, 64), (1, 4, 1, 30))
    assert out.transpose(-3, -2).is_contiguous()
    assert sdpa(*qkv(place)).transpose(1, 2).is_contiguous()
    assert sdpa(*(x[0] for x in qkv(place))).is_contiguous()


def test_key_and_value_may_have_any_two_divisors_of_the_heads(place):
    assert_matches(sdpa, leaves(place, (1, 6, 20, 64), (1, 2, 30, 64), (1, 3, 30, 64)), enable_gqa=True)


@pytest.mark.parametrize("axis", range(5))
def test_empty_tensors_give_zeros_and_gradients_of_zero(place, axis):
    b, h, q_len, k_len, v_dim = (0 if n == axis else size for n, size in enumerate((2, 4, 5, 6, 16)))
    tensors = leaves(place, (b, h, q_len, 8), (b, h, k_len, 8), (b, h, k_len, v_dim))
    results = with_gradients(lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), tensors)
    assert [x.shape for x in results] == [(b, h, q_len, v_dim), *(x.shape for x in tensors)]
    assert all(x.dtype == torch.float16 and not x.any() for x in results)


def test_a_head_size_of_zero_gives_equal_scores(place):
    assert_matches(sdpa, leaves(place, (2, 4, 5, 0), (2, 4, 6, 0), (2, 4, 6, 8)), is_causal=True, scale=1.0)


def test_dropout_follows_the_generator_and_its_gradients_have_the_same_pattern(place):
    query, key, value = qkv(place, 40, 64)
    torch.manual_seed(5)
    kept = sdpa(query, key, torch.eye(64).to(key), dropout_p=0.25) != 0
    assert 0.73 < kept.float().mean() < 0.77
    assert not torch.equal(sdpa(query, key, torch.eye(64).to(key), dropout_p=0.25) != 0, kept)

    def seeded(*tensors):
        torch.manual_seed(5)
        return sdpa(*tensors, dropout_p=0.25)

    assert_matches(seeded, [query, key, value], lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * kept / 0.75) @ v)
    assert not any(x.any() for x in with_gradients(lambda *x: sdpa(*x, dropout_p=1), qkv(place)))


def test_autocast_converts_all_floats_but_fp64(place):
    query, key, value, mask = tensors = [*qkv(place, dtype="float32"), *leaves(place, (20, 30), dtype="float32")]
    with torch.autocast(place, torch.float16):
        got = with_gradients(sdpa, tensors)
        assert sdpa(query, key.bfloat16(), value.half(), mask > 0).dtype == torch.float16
        assert sdpa(*qkv("cpu", dtype="float64")).dtype == torch.float64
    torch.testing.assert_close(got, with_gradients(lambda *x: sdpa(*(y.half() for y in x)), tensors))


def test_one_compiled_graph_serves_all_lengths(place):
    def layer(query, key, value, mask):
        return sdpa(query, key, value, mask, enable_gqa=True) + sdpa(query, key[:, :1], value[:, :1], is_causal=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, (b, q_len, k_len) in enumerate([(3, 20, 30), (5, 33, 9), (3, 17, 17)]):
        tensors = leaves(place, (b, 4, q_len, 60), (b, 2, k_len, 60), (b, 2, k_len, 60), (q_len, k_len))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = with_gradients(compiled, tensors)
        torch.testing.assert_close(got, with_gradients(layer, tensors))


def test_a_compiled_graph_takes_autocast_dropout_and_a_causal_bias(place):
    def layer(query, key, value):
        with torch.autocast(place, torch.float16):
            return sdpa(query, key, value, bias, dropout_p=0.5)

    torch.compiler.reset()
    bias, tensors, results = causal_lower_right(20, 30), qkv(place, dtype="float32"), []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(with_gradients(function, tensors))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_lengths_and_has_gradients(place, strict):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value):
            return sdpa(query, key, value, is_causal=True)

    queries, keys = ({2: torch.export.Dim(name)} for name in ("queries", "keys"))
    example = tuple(x.detach() for x in qkv(place))
    program = torch.export.export(Layer(), example, dynamic_shapes=(queries, keys, keys), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_matches(loaded, qkv(place, 50, 7), lambda *x: upstream(*x, is_causal=True))


@on_cpu
@pytest.mark.parametrize("with_mask", [False, True])
def test_the_custom_op_is_what_it_declares(with_mask):
    q, k, v, mask = leaves("cpu", (1, 5, 4, 12), (1, 7, 2, 12), (1, 7, 2, 3), (1, 1, 5, 7))
    arguments = q, k, v, mask if with_mask else None, torch.tensor([3]), "top_left", 0.5, None
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.rtc_attn.sdpa, arguments, test_utils=checks).values()) == {"SUCCESS"}


def zeros(*shape, **keywords):
    return torch.zeros(shape, **keywords)


@on_cpu
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"key": None}, TypeError, "key is a NoneType; it needs a tensor"),
        (lambda: {"query": torch.nested.nested_tensor([zeros(4, 5, 8)])}, TypeError, "query is a nested tensor"),
        (lambda: {"value": zeros(2, 4, 6, 8).to_sparse()}, TypeError, "value has the layout torch.sparse_coo"),
        (lambda: {"key": zeros(2, 4, 6, 8, device="meta")}, ValueError, "key is on the device meta"),
        (lambda: {"query": zeros(2, 4, 5, 8).char()}, TypeError, "query has the dtype torch.int8; on the CPU it needs"),
        (lambda: {"value": zeros(2, 4, 6, 8).half()}, TypeError, "value has the dtype torch.float16 and query has"),
        (lambda: {"query": zeros(8)}, ValueError, r"query has the shape \[8\]"),
        (lambda: {"key": zeros(2, 4, 6, 9)}, ValueError, "key has a head size of 9; it needs that of query, 8"),
        (lambda: {"value": zeros(2, 4, 6, 513)}, ValueError, "value has a head size of 513; the limit is 512"),
        (lambda: {"value": zeros(2, 4, 7, 8)}, ValueError, "value has 7 tokens; it needs the 6 of key"),
        (lambda: {"key": zeros(2, 2, 6, 8)}, ValueError, r"key has the shape .* \[2, 4\], or enable_gqa=True"),
        (lambda: {"key": zeros(2, 3, 6, 8), "enable_gqa": True}, ValueError, "a multiple of the 3 heads of key"),
        (lambda: {"attn_mask": zeros(5, 6).long()}, TypeError, "attn_mask has the dtype torch.int64"),
        (lambda: {"attn_mask": zeros(2, 5, 6)}, ValueError, r"attn_mask has the shape .* to \[2, 4, 5, 6\]"),
        (lambda: {"attn_mask": zeros(1, 2, 4, 5, 6)}, ValueError, "attn_mask has the shape"),
        (lambda: {"attn_mask": causal_lower_right(6, 6)}, ValueError, "attn_mask is a CausalBias for 6 queries"),
        (lambda: {"attn_mask": causal_lower_right(5, 6), "is_causal": True}, ValueError, "is_causal was given with"),
        (lambda: {"dropout_p": 1.5}, ValueError, "dropout_p is 1.5; it needs to be from 0 to 1"),
        (lambda: {"is_causal": None}, TypeError, "is_causal is None"),
        (lambda: {"enable_gqa": "yes"}, TypeError, "enable_gqa is 'yes'"),
        (lambda: {"scale": "1"}, TypeError, "scale is a str"),
    ],
)
def test_a_bad_argument_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        sdpa(**{"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 6, 8), "value": zeros(2, 4, 6, 8)} | changes())


@on_cpu
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_tangent_is_refused_and_not_dropped():
    x = zeros(2, 4, 5, 8)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="key is a dual tensor"):
        sdpa(x, torch.autograd.forward_ad.make_dual(x, x), x)


@pytest.mark.parametrize("place", PLACES[1:], indirect=True)
def test_a_gpu_has_no_fallback_for_fp32_or_a_mask_on_the_cpu(place):
    with pytest.raises(TypeError, match=r"query has the dtype torch\.float32; on a GPU it needs"):
        sdpa(*qkv(place, dtype="float32"))
    with pytest.raises(ValueError, match="attn_mask is on cpu and query is on cuda"):
        sdpa(*qkv(place), zeros(20, 30))
