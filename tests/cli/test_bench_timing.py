"""What the timed graphs hold, on stand-ins for CuPy's and PyTorch's streams."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from cli import timing


@pytest.fixture
def gpu(monkeypatch):
    """`launch(library, kernel)` goes to that library's current stream, and `graphs` has what was captured."""
    current, graphs = {}, []

    @contextlib.contextmanager
    def using(library, stream):
        current[library] = stream
        yield
        del current[library]

    class Stream(contextlib.ExitStack):
        def __init__(self, non_blocking):
            super().__init__()
            self.ptr, self.kernels = self, []

        def __enter__(self):
            self.enter_context(using("cupy", self))

        def synchronize(self):
            pass

        def begin_capture(self):
            self.kernels = []

        def end_capture(self):
            graphs.append(self.kernels)
            return SimpleNamespace(launch=lambda: None)

    def launch(library, kernel):
        current[library].kernels.append(kernel)

    def idle():
        return SimpleNamespace(record=lambda: None, synchronize=lambda: None)

    cuda = SimpleNamespace(Stream=Stream, Event=idle, Device=idle, get_elapsed_time=lambda start, end: 0.008)
    cupy = SimpleNamespace(cuda=cuda, empty=lambda size, dtype: None, invert=lambda x, out: launch("cupy", "small"))
    torch_cuda = SimpleNamespace(
        is_initialized=lambda: True, ExternalStream=lambda ptr: ptr, stream=lambda stream: using("torch", stream)
    )
    monkeypatch.setattr(timing, "import_cupy", lambda: cupy)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=torch_cuda))
    return SimpleNamespace(launch=launch, graphs=graphs)


def test_a_small_kernel_is_captured_before_each_call_of_either_library(gpu):
    calls = {"ours": [lambda: gpu.launch("cupy", "ours")], "peer": [lambda: gpu.launch("torch", "peer")]}
    assert timing.microseconds_interleaved(calls, timing.microseconds_in_a_model) == {"ours": 1, "peer": 1}
    assert gpu.graphs == [["small", "ours"] * 8, ["small", "peer"] * 8] * timing.ROUNDS


def test_the_demos_calls_run_back_to_back(gpu):
    timing.microseconds([lambda: gpu.launch("cupy", "ours")])
    assert gpu.graphs == [["ours"] * 8]
