"""Where results and scratch come from while a graph is captured."""

import contextlib
from collections import defaultdict
from typing import Any


class GraphPool:
    """A library's own pool for a graph. Its rules for graphs then cover the arguments too, and nothing need be done."""

    covers_arguments = True

    def in_use(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class CupyGraphPool(GraphPool):
    """CuPy has no pools for graphs. This one keeps every block that it takes from CuPy's allocator.

    So what the caller drops is used again by later calls on the same stream of the graph, and by nothing else.
    """

    covers_arguments = False

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._allocate = cuda, cuda.get_allocator()
        self._free: dict[tuple[int, int], list[Any]] = defaultdict(list)  # by stream and size

    def in_use(self) -> contextlib.AbstractContextManager[Any]:
        using: contextlib.AbstractContextManager[Any] = self._cuda.using_allocator(self._lend)
        return using

    def _lend(self, size: int) -> Any:
        if size == 0:
            return self._allocate(0)
        free = self._free[self._cuda.get_current_stream().ptr, size]
        block = free.pop() if free else self._allocate(size)
        return self._cuda.MemoryPointer(
            self._cuda.UnownedMemory(block.ptr, size, _Loan(block, free), block.device_id), 0
        )


class _Loan:
    """Owns a block for as long as some array uses it."""

    def __init__(self, block: Any, free: list[Any]) -> None:
        self._block, self._free = block, free

    def __del__(self) -> None:
        self._free.append(self._block)
