import numpy as np
import pytest

from rtc_attn.compat.aiter import paged_attention_v1
from tests.support import oracle
from tests.support.arrays import junk
from tests.support.backends import Reference
from tests.support.decode_cases import Case, Inputs, slopes
from tests.support.oracle import BF16, E4M3, E4M3_FNUZ, FP16
from tests.support.upstream_arguments import aiter_arguments


def run(backend, inputs, **changes):
    arguments = {name: backend.put(x) for name, x in aiter_arguments(inputs, **changes).items()}
    positional = [arguments.pop(name) for name in list(arguments)[:16]]
    assert paged_attention_v1(*positional, **arguments) is positional[0]
    return backend.get(positional[0])


def assert_right(out, inputs, rows=slice(None), out_scale=1):
    exact, plain = (inputs.expected(dtype)[0].reshape(out.shape) / out_scale for dtype in (None, inputs.case.dtype))
    oracle.assert_as_good_as_plain(out[rows], exact[rows], oracle.rounded(plain[rows], out.dtype))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (Case("plain", dtype=FP16, layout="HND"), {}),
        (
            Case("alibi in the cap", arrays={"alibi_slopes": slopes}, options={"softcap": 3.0, "window": (9, 0)}),
            {"sliding_window": 10},
        ),
        (Case("fp8", kv_dtype=E4M3, kv_scales="one"), {"kv_cache_dtype": "fp8_e4m3"}),
        (Case("fnuz", kv_dtype=E4M3_FNUZ, kv_scales="one"), {}),
        (Case("three tokens", q_len=3), {"mtp": 3}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_results(backend, case, changes):
    inputs = Inputs(case)
    assert_right(run(backend, inputs, **changes), inputs)


def test_only_sequences_of_one_row_are_written(backend):
    inputs = Inputs(Case("mixed", lengths=(300, 50, 9, 0, 200), q_len=(1, 4, 0, 1, 1)))
    inputs.args[3][1] = -1  # a skipped sequence is never read
    out = run(backend, inputs)
    assert np.isnan(out[1:5]).all()
    assert_right(out, inputs, [0, 5, 6])


def test_query_rows_need_not_start_at_zero(backend):
    inputs = Inputs(Case("offset", lengths=(30, 5), q_len=(1, 1)))
    query = np.concatenate([junk((2, 8, 64), BF16), inputs.args[0]])
    out = run(backend, inputs, query=query, out=junk(query.shape, BF16), cu_query_lens=np.array([2, 3, 4], np.int32))
    assert np.isnan(out[:2]).all()
    assert_right(out[2:], inputs)


def test_an_fp8_cache_needs_its_scales():
    with pytest.raises(TypeError, match="v_scale is None"):
        run(Reference(), Inputs(Case("unscaled", kv_dtype=E4M3, kv_scales="one")), v_scale=None)


def test_uint8_is_the_devices_own_fp8(backend):
    fp8 = E4M3_FNUZ if backend.has_kernels and backend.gpu.chip.target.name in ("gfx90a", "gfx942") else E4M3
    inputs = Inputs(Case("bytes", kv_dtype=fp8, kv_scales="one"))
    q, k, v = inputs.args[:3]
    as_bytes = {"key_cache": k.view(np.uint8), "value_cache": v.view(np.uint8), "out": np.zeros(q.shape, np.uint8)}
    out = run(backend, inputs, **as_bytes, fp8_out_scale=np.array([2**-6], np.float32))
    assert_right(out.view(fp8), inputs, out_scale=2**-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_cache_layout": "nhd"}, ValueError, "kv_cache_layout is 'nhd'"),
        ({"kv_cache_dtype": "int8"}, ValueError, "kv_cache_dtype is 'int8'"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "key_cache has the dtype bf16"),
        ({"logits_soft_cap": -1.0}, ValueError, "logits_soft_cap is -1.0"),
        ({"workspace_buffer": np.empty(5, np.uint8)}, ValueError, "workspace_buffer has 5 bytes; it needs 6528"),
        ({"max_context_len": 10**4}, ValueError, "block_tables holds 240 keys a row"),
        ({"block_tables": np.zeros(6, np.int32)}, ValueError, r"block_tables has the shape \[6\]"),
        ({"block_tables": np.zeros((5, 20), np.int32)}, ValueError, "block_tables .* to match context_lens"),
        ({"query": np.zeros((6, 7, 64), BF16), "out": np.zeros((6, 7, 64), BF16)}, ValueError, "query has 7 heads"),
        ({"mtp": 2}, ValueError, "query has 6 rows"),
        ({"mtp": 2, "cu_query_lens": np.arange(7)}, ValueError, "mtp is 2 and cu_query_lens"),
        ({"fp8_out_scale": np.ones(1, np.float32)}, TypeError, "out has the dtype bf16"),
    ],
)
def test_errors_use_upstreams_names(changes, error, message):
    with pytest.raises(error, match=message):
        run(Reference(), Inputs(Case("errors")), **changes)
