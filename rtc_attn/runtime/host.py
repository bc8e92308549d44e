"""Views as NumPy arrays: in place for CPU memory, and as copies for a GPU's."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtc_attn.core.views import View


class Host:
    def __init__(self, pointers: dict[str, int], download: Callable[[int, int], NDArray[np.uint8]] | None) -> None:
        self._pointers = pointers
        self._download = download

    def array(self, view: View) -> NDArray[Any]:
        if view.size == 0:
            return np.empty(view.shape, view.dtype.numpy)
        pointer, copy = self._pointers[view.address.array] + view.address.offset, None
        if self._download:
            low, high = view.extent
            copy = self._download(pointer + low, high - low)
            pointer = copy.ctypes.data - low
        interface = {
            "version": 3,
            "data": (pointer, not view.writable),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"=u{view.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=copy)).view(view.dtype.numpy)

    def __call__(self, problem: Any) -> Any:
        """A problem, or any part of one, with arrays in place of its views."""
        if isinstance(problem, View):
            return self.array(problem)
        if isinstance(problem, tuple):
            return tuple(map(self, problem))
        if is_dataclass(problem) and not isinstance(problem, type):
            return replace(problem, **{field.name: self(getattr(problem, field.name)) for field in fields(problem)})
        return problem
