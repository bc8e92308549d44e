"""Paddle's own tensors in `compat.paddle`: the real wheel on the CPU, and a stand-in for its GPU build."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rtc_attn import ColumnMask, attention, attention_backward
from rtc_attn.compat import paddle as ours
from rtc_attn.compat.paddle_tensors import Paddle
from rtc_attn.runtime.executable import Executable
from tests.support.backends import Emulated, needs_module
from tests.support.column_masks import dense_mask, random_ranges
from tests.support.compat_calls import CALLS, SQUARE, name_of, results_of
from tests.support.flash_cases import PACKED, assert_masked, qkv
from tests.support.oracle import E4M3, assert_same_bits, assert_same_results

PADDLE_CALLS = [call for call in CALLS if name_of(call).startswith("paddle")]
BLOCK = next(call for call in PADDLE_CALLS if call.function is ours.block_multihead_attention)


@pytest.fixture
def paddle():
    return needs_module("paddle")


def put(x, stop_gradient=True):
    if not isinstance(x, np.ndarray):
        return x
    paddle = sys.modules["paddle"]
    tensor = paddle.empty(list(x.shape), getattr(paddle, x.dtype.name))
    memory_of(tensor)[...] = x
    tensor.stop_gradient = stop_gradient
    return tensor


def memory_of(tensor):
    """A dense tensor as a NumPy array, which `.numpy()` cannot give for bf16 or FP8."""
    assert isinstance(tensor, sys.modules["paddle"].Tensor)
    assert tensor.is_contiguous()
    dtype = np.dtype(str(tensor.dtype).removeprefix("paddle."))
    interface = {"data": (tensor.data_ptr(), False), "shape": tuple(tensor.shape), "typestr": f"=u{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=tensor)).view(dtype)


def assert_as_with_numpy(call, given):
    arrays = call.copied()
    for got, expected in zip(*(results_of(call.function(**x)) for x in (given, arrays)), strict=True):
        assert_same_bits(memory_of(got), expected)
    for name in call.writes:
        assert_same_bits(memory_of(given[name]), arrays[name])


@pytest.mark.parametrize("call", PADDLE_CALLS, ids=name_of)
def test_tensors_give_tensors_and_are_updated_in_place(paddle, call):
    assert_as_with_numpy(call, {name: put(x) for name, x in call.arguments.items()})


@pytest.mark.parametrize("call", PADDLE_CALLS, ids=name_of)
def test_scalars_may_be_tensors(paddle, call):
    scalars = {name: np.array(x) for name, x in call.arguments.items() if isinstance(x, int | float | tuple)}
    assert_as_with_numpy(call, {name: put(x) for name, x in (call.arguments | scalars).items()})


@pytest.mark.parametrize("call", [c for c in PADDLE_CALLS if c.function is not ours.blha_get_max_len], ids=name_of)
def test_a_tensor_that_needs_a_gradient(paddle, call):
    floats = [name for name, x in call.arguments.items() if isinstance(x, np.ndarray) and x.dtype.kind not in "iu"]
    for name in floats:
        assert_as_with_numpy(call, {other: put(x, other != name) for other, x in call.arguments.items()})
    with paddle.no_grad():
        assert_as_with_numpy(call, {name: put(x, name not in floats) for name, x in call.arguments.items()})


def test_flashmask_attention_has_the_gradients_of_attention_backward(paddle):
    q, k, v, d_out = np.random.default_rng(0).normal(size=(4, 1, 40, 2, 64)).astype(np.float32)
    mask, tensors = ColumnMask.causal_documents([15, 25]), [put(q, False), put(k, True), put(v, False)]
    out = ours.flashmask_attention(*tensors, put(mask.ranges), causal=True)
    (out * put(d_out)).sum().backward()
    expected = attention_backward(d_out, q, k, v, *attention(q, k, v, mask=mask, return_lse=True), mask=mask)
    assert_same_results([tensors[0].grad.numpy(), tensors[2].grad.numpy()], [expected.dq, expected.dv])
    assert tensors[1].grad is None


@pytest.mark.parametrize("changed", ["input", "result"])
def test_a_tensor_that_changes_before_the_backward_pass_is_noticed(paddle, changed):
    x = put(np.ones((1, 4, 2, 64), np.float32), False) * 1
    out = ours.flashmask_attention(x, x, x, causal=True)
    (x if changed == "input" else out).scale_(3)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        out.sum().backward()


def test_a_second_derivative_raises(paddle):
    q, k = (put(np.ones((1, 4, 2, 64), np.float32), False) for _ in range(2))
    dq, _ = paddle.grad(ours.flashmask_attention(q, k, k.detach(), causal=True).sum(), [q, k], create_graph=True)
    with pytest.raises((RuntimeError, OSError), match="attention has no second derivative"):
        dq.sum().backward()


def test_flashmask_across_ranks_passes_gradients_through_pytorch(paddle):
    from rtc_attn.compat.paddle_autograd import through_torch

    needs_module("torch")
    x, y = put(np.float32([2, 3]), False), put(np.float32([5, 7]))
    product, square = through_torch(lambda a, b: (a * b, a * a), [x, y])
    (product + square).sum().backward()
    assert (product.tolist(), x.grad.tolist()) == ([10, 21], [9, 13])


def bias_parameter(paddle):
    bias = put(BLOCK.arguments["qkv_bias"])
    parameter = paddle.base.framework.EagerParamBase.from_tensor(bias)
    assert not parameter.stop_gradient
    return parameter


def test_a_parameter_as_the_bias(paddle):
    given = {name: put(x) for name, x in BLOCK.arguments.items()} | {"qkv_bias": bias_parameter(paddle)}
    out = BLOCK.function(
        **{name: put(x) for name, x in BLOCK.arguments.items()} | {"qkv_bias": given["qkv_bias"], "out_scale": -1}
    )[0]
    with pytest.raises((RuntimeError, OSError), match="block_multihead_attention has no gradient"):  # Paddle wraps it
        out.astype("float32").sum().backward()
    with paddle.no_grad():
        assert_as_with_numpy(BLOCK, given)
        assert all(x is given[name] for x, name in zip(BLOCK.function(**given)[1:], BLOCK.writes, strict=True))


def test_a_parameter_and_caches_behind_an_array_of_another_library(paddle):
    tensors = {name: put(BLOCK.arguments[name]) for name in BLOCK.writes[1:]} | {"qkv_bias": bias_parameter(paddle)}
    with pytest.raises(TypeError, match="qkv_bias requires a gradient"):
        BLOCK.function(**BLOCK.copied() | tensors)
    with paddle.no_grad():
        out, _, *caches = BLOCK.function(**BLOCK.copied() | tensors)
    expected, _, *expected_caches = BLOCK.function(**BLOCK.copied())
    assert_same_results((out, *map(memory_of, caches)), (expected, *expected_caches))


def test_views_and_lists(paddle):
    q, k, v, starts_q, starts_k, *longest = PACKED
    both = put(np.concatenate([k, v], axis=2))
    tensors = put(q.swapaxes(0, 1)).transpose([1, 0, 2]), both[:, :, :64], both[:, :, 64:]
    out, _ = ours.flash_attn_varlen_func(*tensors, starts_q.tolist(), starts_k.tolist(), *longest)
    assert_same_bits(memory_of(out), ours.flash_attn_varlen_func(*PACKED)[0])


def test_fp8_goes_in_and_comes_out(paddle):
    arrays = qkv((2, 3), (2, 5), E4M3)
    assert_same_bits(memory_of(ours.flash_attn_v3(*map(put, arrays))[0]), ours.flash_attn_v3(*arrays)[0])
    call = BLOCK._replace(arguments=BLOCK.arguments | {"quant_max_bound": 448.0})
    assert_as_with_numpy(call, {name: put(x) for name, x in call.arguments.items()})


def test_empty_tensors(paddle):
    empty, full = paddle.empty([2, 0, 2, 64], "float32"), paddle.ones([2, 3, 2, 64], "float32")
    assert tuple(ours.flash_attention(empty, full, full)[0].shape) == (2, 0, 2, 64)
    assert not ours.flash_attention(full, empty, empty)[0].numpy().any()


def test_tensors_that_cannot_be_read(paddle):
    q, k, _ = map(put, SQUARE)
    for value, message in (
        (paddle.ones([2, 2]).to_sparse_coo(2), "value has no memory of its own"),
        (paddle.Tensor(), "value has"),
        (paddle.ones([2, 20, 2, 64], "int16"), "value has the dtype int16"),
    ):
        with pytest.raises(TypeError, match=message):
            ours.flash_attention(q, k, value)


def test_across_ranks(paddle, told):
    (q, k, v), rows = qkv((2, 20), (2, 70)), random_ranges(2, 1, 20, 140, 2)
    results = ours.flashmask_attention_v2(*map(put, (q, k, v, rows)), nranks=2)
    assert_masked(*map(memory_of, results), q, np.hstack([k, k]), np.hstack([v, v]), dense_mask(rows, False, 20))


class GpuBuild:
    """What we use of Paddle's GPU build, over the emulator's arrays. Its current device is not that of the tensors."""

    def __init__(self, backend, stream):
        index = backend.gpu.index
        self.current = index + 1

        class Tensor:
            stop_gradient = True
            place = SimpleNamespace(is_gpu_place=lambda: True, gpu_device_id=lambda: index)

            def __init__(self, values):
                self.array, self.shape, self.dtype = backend.put(values), values.shape, f"paddle.{values.dtype.name}"
                self.strides = [stride // values.itemsize for stride in values.strides]

            def is_dense(self):
                return True

            def data_ptr(self):
                return self.array.values.ctypes.data

        def empty(shape, dtype, place):
            assert place == self.current == index
            return Tensor(np.zeros(shape, dtype))

        @contextlib.contextmanager
        def guard(place):
            previous, self.current = self.current, place
            yield
            self.current = previous

        streams = {index: SimpleNamespace(stream_base=SimpleNamespace(cuda_stream=stream))}
        self.Tensor, self.CUDAPlace, self._C_ops = Tensor, int, SimpleNamespace(empty=empty)
        self.device = SimpleNamespace(current_stream=streams.get)
        self.base = SimpleNamespace(framework=SimpleNamespace(_dygraph_place_guard=guard))
        self.bfloat16, self.float32, self.uint8 = "bfloat16", "float32", "uint8"


def test_a_call_runs_on_paddles_stream_and_allocates_on_its_tensors_device(monkeypatch):
    backend, stream, streams, run = Emulated("sm_90a"), 0x5EED, [], Executable.run
    expected = backend.call(ours.flash_attn_varlen_func, *PACKED)
    build = GpuBuild(backend, stream)
    monkeypatch.setitem(sys.modules, "paddle", build)
    monkeypatch.setattr(Paddle, "gpu", lambda *_: backend.gpu)
    monkeypatch.setattr(Executable, "run", lambda self, pointers, on: (streams.append(on), run(self, pointers, on)))
    results = ours.flash_attn_varlen_func(*map(build.Tensor, PACKED[:5]), *PACKED[5:])
    assert streams == [stream]
    for result, right in zip(results, expected, strict=True):
        assert_same_bits(backend.get(result.array), right)
