"""`Kernels`: from a call or a shape to sources and resources. `test_compile.py` checks the numbers of every kernel."""

import numpy as np
import pytest

from rtc_attn import Kernels, SetupError, attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit.sources import Source
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.kernels import Kernel
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.kv_cache.slots import CACHE_SLOTS_KERNEL
from tests.support.compiling import assert_fits, needs_compiler
from tests.support.oracle import BF16
from tests.support.picked_kernels import idle_backend


def layer(backend, tokens):
    q, kv = (backend.put(np.zeros((1, count, heads, 64), BF16)) for count, heads in ((tokens, 8), (70, 2)))
    return attention(q, kv, kv, causal=True)


def labels(kernels):
    return [kernel.label for kernel in kernels]


def test_a_call_lists_what_it_launches_whether_cold_or_warm():
    backend = idle_backend("sm_90a")
    for tokens in (1, 1, 70):
        backend.gpu.launched.clear()
        kernels = Kernels.of_call(layer, backend, tokens=tokens)
        assert labels(kernels) == [spec.label for spec in backend.gpu.launched]
        (main,) = (label for label in labels(kernels) if "head_dim" in label)
        assert main in labels(Kernels.of_shape("sm_90a", head_dim=64, block_size=None, gqa_ratio=4))


def test_calls_nest_and_list_a_kernel_once():
    backend = idle_backend("sm_80")
    once = Kernels.of_call(layer, backend, 1)
    assert labels(Kernels.of_call(lambda: [Kernels.of_call(layer, backend, 1) for _ in range(2)])) == labels(once)


def test_a_call_shows_its_kernels_or_why_it_has_none(unemulated):
    shown = repr(Kernels.of_call(layer, unemulated, 1))
    assert ("paged_decode q=bf16" if unemulated.has_kernels else "Arrays on the CPU use none") in shown


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_a_shape_shows_its_numbers_with_no_gpu(arch):
    kernel = Kernels.of_shape(arch, head_dim=128, kv_dtype="fp8_e4m3", gqa_ratio=4)[0]
    spec = DecodeShape(Dtype.bf16, Dtype.fp8_e4m3, 128, 128, 16, 4).specs(TARGETS[arch])[0]
    used = assert_fits(spec)
    numbers = used.registers, used.spilled, used.static_shared_bytes + spec.shared_bytes
    titles, row = repr(Kernels([kernel])).splitlines()
    assert titles.split()[:2] == ["target", "registers"]
    assert row.split() == ["0", arch, *map(str, numbers), *spec.label.split()]
    assert "registers={}, spilled_bytes={}, shared_bytes={}".format(*numbers) in repr(kernel)


def test_the_source_needs_no_compiler(empty_cache):
    source = Kernels.of_shape("sm_90a", head_dim=96)[0].source
    assert "kHeadDim = 96" in source and "#include" not in source
    assert not empty_cache.exists()


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_the_source_compiles_alone(arch):
    spec = HelperSpec(TARGETS[arch], CACHE_SLOTS_KERNEL)
    assert needs_compiler(spec.target).compile(Source("alone.cu", Kernel(spec).source, {}), spec.target).code


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"arch": "sm_70"}, SetupError, "It supports sm_75"),
        ({"arch": "sm_75"}, TypeError, "it needs fp16"),
        ({"arch": 90}, TypeError, "arch is 90"),
        ({"dtype": "fp32"}, TypeError, "dtype is 'fp32'"),
        ({"kv_dtype": "fp16"}, TypeError, "kv_dtype is 'fp16'; it needs bf16"),
        ({"v_dim": 8, "kv_dtype": "int8"}, ValueError, "v_dim is 8; int8 needs a multiple of 16"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"gqa_ratio": 2**30}, ValueError, "gqa_ratio is 1073741824"),
    ],
)
def test_a_bad_shape_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        Kernels.of_shape(**{"arch": "sm_80", "head_dim": 64} | change)
