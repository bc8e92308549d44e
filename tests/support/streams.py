"""Streams and CUDA graphs of CuPy and PyTorch, and in-place writes to the arrays that a graph has captured."""

import contextlib

import numpy as np

from tests.support.backends import Cupy, span


class Stream:
    """A new stream of the back end's library. `native` is that library's own object."""

    def __init__(self, backend):
        self.backend, self.is_cupy = backend, isinstance(backend, Cupy)
        self.cuda = backend.cupy.cuda if self.is_cupy else backend.torch.cuda
        self.native = self.cuda.Stream(non_blocking=True) if self.is_cupy else self.cuda.Stream()

    @contextlib.contextmanager
    def current(self):
        (self.cuda.Device() if self.is_cupy else self.cuda).synchronize()
        with self.native if self.is_cupy else self.cuda.stream(self.native):
            yield
        self.native.synchronize()

    def run(self, work):
        """After all earlier work on the device. It waits for the end."""
        with self.current():
            return work()

    def capture(self, work):
        """What `work` returns, and a function that replays it on this stream without waiting."""
        with self.current():
            if self.is_cupy:
                self.native.begin_capture()
                try:
                    result = work()
                finally:
                    graph = self.native.end_capture()
                return result, lambda: graph.launch(self.native)
            graph = self.cuda.CUDAGraph()
            with self.cuda.graph(graph, stream=self.native):
                result = work()

        def replay():
            with self.cuda.stream(self.native):
                graph.replay()

        return result, replay


def overwrite(backend, array, values):
    raw = array.view(np.uint8 if isinstance(backend, Cupy) else backend.torch.uint8).reshape(-1)
    backend.write(raw, 0, span(values))


def refill(backend, arrays, blanks, contents):
    """Overwrite each array with its blank, and a corner of it with new values."""
    for array, blank, values in zip(arrays, blanks, contents, strict=True):
        filled = blank.copy()
        filled[tuple(map(slice, values.shape))] = values
        overwrite(backend, array, filled)
