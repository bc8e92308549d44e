"""Arrays that a mask or a variant holds between calls."""

from typing import Any

import numpy as np

from rtc_attn.runtime.arrays import CPU, Library, is_traced, traced_view, view_of
from rtc_attn.runtime.gpu import selected
from rtc_attn.runtime.inputs import LISTS, array_info, read_on_host
from rtc_attn.runtime.lifetime import memory_of_graph


class DeviceConstant:
    """A NumPy array or a list is copied, and goes to a GPU when a call there first needs it. Others stay in place."""

    def __init__(self, name: str, array: Any) -> None:
        if isinstance(array, (np.ndarray, *LISTS)):
            try:
                array = np.array(array, subok=True)
            except ValueError as error:
                raise ValueError(f"{name} is a list that is not a rectangle of numbers ({error})") from None
            array.flags.writeable = False
        self.array, self.view = (
            array,
            traced_view(name, array) if is_traced() else view_of(name, array_info(name, array)),
        )
        # By library and device, then by stream: a library reuses freed memory in the order of the stream that got it.
        self._copies: dict[tuple[Library, int], dict[int, Any]] = {}

    def beside(self, name: str, other: Any) -> Any:
        """The array, on the device of a call's `other` array, which errors call `name`."""
        if not isinstance(self.array, np.ndarray) or is_traced():
            return self.array
        library, device = array_info(name, other)[:2]
        if device == CPU:
            return self.array
        library = library.for_results(device)
        gpu, stream = library.gpu(device), library.stream(device)
        copies = self._copies.setdefault((library, device), {})
        if gpu and gpu.capture_id(stream) is not None:
            if not copies:
                raise RuntimeError(f"{self.view.name} is not on the GPU yet; call once before capturing a graph")
            first = next(iter(copies.values()))
            with selected(gpu):
                memory_of_graph(gpu, stream).arrays.append(first)
            return first
        if stream not in copies:
            copy = library.upload(self.array.copy(), device)
            if not copies:
                read_on_host(self.view.name, copy)  # waits, so that a graph on any stream may read it from now on
            copies[stream] = copy
        return copies[stream]

    def on_host(self) -> Any:
        return self.array if isinstance(self.array, np.ndarray) else read_on_host(self.view.name, self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceConstant, (self.view.name, self.array)
