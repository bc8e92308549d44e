"""Keeps the calls on some memory in order when they come from several streams."""

import sys
from typing import Any

from rtc_attn.runtime.arrays import Cupy, Library, Torch
from rtc_attn.runtime.gpu import selected


class StreamOrder:
    """Starts on the library's current stream."""

    def __init__(self, library: Library, device: int) -> None:
        self._library, self._device = library, device
        self.handle, self._stream = library.stream(device), self._current()  # the object keeps the handle alive

    def move_to(self, handle: int) -> None:
        """The current stream, whose handle this is, waits for the one before. The host does not."""
        stream = self._current()
        with selected(self._library.gpu(self._device)):
            stream.wait_event(
                self._stream.record_event() if isinstance(self._library, Torch) else self._stream.record()
            )
        self.handle, self._stream = handle, stream

    def _current(self) -> Any:
        if isinstance(self._library, Torch):
            return sys.modules["torch"].cuda.current_stream(self._device)
        return sys.modules["cupy"].cuda.get_current_stream(self._device) if isinstance(self._library, Cupy) else None
