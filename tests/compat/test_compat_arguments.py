"""What holds for every call of `compat`: scalars may come as arrays, and only upstream's outputs are written."""

import numpy as np
import pytest

from rtc_attn.compat import flash_attn, flash_attn_2, flash_mla, paddle
from tests.support.backends import Emulated
from tests.support.compat_calls import CALLS, MODULES, SQUARE, name_of, results_of
from tests.support.flash_cases import PACKED, Step, StepInputs
from tests.support.oracle import BF16, assert_same_bits, assert_same_results

every_call = pytest.mark.parametrize("call", CALLS, ids=name_of)


def test_every_entry_point_has_a_call():
    public = {getattr(module, name) for module in MODULES for name in module.__all__}
    others = {flash_attn_2.bert_padding, flash_mla.FlashMLASchedMeta, paddle.flashmask_get_unique_id}
    assert public - {call.function for call in CALLS} == others


def tensor(value):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(np.array(value))


def each_side(convert):
    return lambda value: [*map(convert, value)] if isinstance(value, tuple) else convert(value)


FORMS = {
    "numpy arrays": np.array,
    "numpy scalars": each_side(lambda value: np.array(value)[()]),
    "tensors": tensor,
    "tensors as sides": each_side(tensor),
}


@every_call
@pytest.mark.parametrize("form", FORMS)
def test_scalars_may_be_arrays_and_leave_the_call_warm(call, form, preparations):
    expected = results_of(call.function(**call.copied()))
    names = [
        name for name, x in call.arguments.items() if isinstance(x, int | float | tuple) and "max_seqlen" not in name
    ]
    preparations.clear()
    got = call.function(**call.copied() | {name: FORMS[form](call.arguments[name]) for name in names})
    assert_same_results(results_of(got), expected)
    assert not preparations


@pytest.mark.parametrize("call", [c for c in CALLS if any("max_seqlen" in name for name in c.arguments)], ids=name_of)
@pytest.mark.parametrize("form", FORMS)
def test_the_longest_lengths_may_be_arrays(call, form):
    longest = {name: FORMS[form](x) for name, x in call.arguments.items() if "max_seqlen" in name and x is not None}
    got, expected = (results_of(call.function(**call.copied() | changes)) for changes in (longest, {}))
    assert_same_results(got, expected)


def test_a_tensor_that_changes_in_place_is_read_again():
    window, scale = tensor([5, 1]), tensor(0.25)
    for _ in range(2):
        expected = flash_attn.flash_attn_func(*SQUARE, window_size=window.tolist(), softmax_scale=scale.item())
        assert_same_bits(flash_attn.flash_attn_func(*SQUARE, window_size=window, softmax_scale=scale), expected)
        window += 3
        scale *= 2


def test_scalars_of_other_dtypes_and_of_one_element():
    given = {"window_size": np.uint16([5, 1]), "softmax_scale": BF16.type(0.25), "softcap": np.float16([1.5])}
    expected = flash_attn.flash_attn_func(*SQUARE, window_size=(5, 1), softmax_scale=0.25, softcap=1.5)
    assert_same_bits(flash_attn.flash_attn_func(*SQUARE, **given), expected)


def test_scalars_may_lie_on_the_device(backend):
    got = backend.call(flash_attn.flash_attn_func, *SQUARE, window_size=np.int64([5, 1]), softcap=np.array(1.5))
    assert_same_bits(got, backend.call(flash_attn.flash_attn_func, *SQUARE, window_size=(5, 1), softcap=1.5))


def test_a_graph_cannot_read_a_scalar_on_the_device_and_needs_no_hint(monkeypatch):
    backend = Emulated("sm_90a")
    monkeypatch.setattr(backend.gpu, "capturing", True)
    with pytest.raises(RuntimeError, match=r"window_size is on the GPU .* a graph cannot capture"):
        backend.call(flash_attn.flash_attn_func, *SQUARE, window_size=np.int64([5, 1]))
    inputs = StepInputs(Step("a hint", (70, 0, 31), (3, 0, 2), (3, 0, 2), rotary=32, options={"causal": True}))
    inputs.check(*inputs.run(backend, max_seqlen_q=np.array(3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_size": np.array([1, 2, 3])}, r"window_size is \(1, 2, 3\); it needs a pair"),
        ({"window_size": np.array(5)}, "window_size is 5; it needs a pair"),
        ({"window_size": np.array([1.5, 2])}, "a side of window_size is 1.5"),
        ({"window_size": (np.array([1, 2]), 0)}, r"a side of window_size is an array of the shape \[2\]"),
        ({"softmax_scale": np.ones(2)}, r"softmax_scale is an array of the shape \[2\]; it needs one value"),
        ({"causal": np.array(0.5)}, "causal is 0.5"),
    ],
)
def test_an_array_that_is_no_such_scalar(changes, message):
    with pytest.raises(TypeError, match=message):
        flash_attn.flash_attn_varlen_func(*PACKED, **changes)


def arrays_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


@every_call
def test_only_upstreams_outputs_are_written(unemulated, call):
    given = {name: unemulated.put(x) for name, x in call.arguments.items()}
    for name, array in arrays_of(given).items():
        array.flags.writeable = name in call.writes
    call.function(**given)
    before = arrays_of(call.arguments)
    assert {name for name, x in before.items() if unemulated.get(given[name]).tobytes() != x.tobytes()} == {
        *call.writes
    }


@pytest.mark.parametrize("call", [call for call in CALLS if call.writes], ids=name_of)
def test_a_read_only_output_is_refused_before_any_write(call):
    for name in call.writes:
        given = call.copied()
        given[name].flags.writeable = False
        with pytest.raises(ValueError, match=f"{name} is read-only"):
            call.function(**given)
        for other in call.writes:
            assert_same_bits(given[other], call.arguments[other])
