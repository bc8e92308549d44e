"""Which sequence holds which pages of a cache. All of this is on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rtc_attn.core.arguments import check_integer
from rtc_attn.core.limits import ceil_div

Row = tuple[int, ...]  # of a block table


class Holding(NamedTuple):
    pages: Row
    lengths: tuple[int, ...]  # one per layer, since a step reaches the layers in turn
    longest: int  # of them
    latest: int  # the layer that was last given tokens
    forked_after: int  # the earliest layer after which this or an ancestor was forked, or else the last

    def due(self, layer: int) -> int:
        """How many tokens a layer has unless it missed a step, be that the latest or the one that a fork came in."""
        forked = self.lengths[self.forked_after] if layer > self.forked_after else 0
        return max(self.lengths[self.latest], forked)


class Growth(NamedTuple):
    """What appending would change. Nothing has changed yet."""

    holdings: dict[Hashable, Holding]
    new_pages: list[int]
    copies: list[tuple[int, int]]  # a shared page that is to be written, and the new one that replaces it


class Pages:
    def __init__(self, count: int, block_size: int, layers: int) -> None:
        self.count, self.block_size = count, block_size
        self.holdings: dict[Hashable, Holding] = {}
        self.unused = list(reversed(range(count)))  # taken from the end
        self.users = [0] * count
        self.nothing = Holding((), (0,) * layers, 0, layers - 1, layers - 1)
        self._last_shared: tuple[object, int] = None, 0  # every layer of a step asks for the same

    def of(self, name: Hashable) -> Holding:
        if name not in self.holdings:
            raise ValueError(f"the cache has no sequence {name!r}; append or fork starts one")
        return self.holdings[name]

    def of_all(self, names: Sequence[Hashable]) -> list[Holding]:
        try:
            return [*map(self.holdings.__getitem__, names)]
        except KeyError:
            return [*map(self.of, names)]

    def shared_prefix(self, rows: list[Row], lengths: list[int]) -> int:
        """How many tokens lie on the full pages that all rows start with. Forks keep this number as they grow."""
        if len(rows) < 2 or rows[0][:1] != rows[-1][:1]:
            return 0
        if self._last_shared[0] != (rows, lengths):
            pages = min(_common_pages(rows), min(lengths) // self.block_size)
            self._last_shared = (rows, lengths), pages * self.block_size
        return self._last_shared[1]

    def plan(self, names: Sequence[Hashable], counts: Sequence[int], layer: int) -> Growth:
        holdings = {name: self.holdings.get(name, self.nothing) for name in names}
        spare, new_pages, copies = reversed(self.unused), [], []
        leavers: dict[int, int] = defaultdict(int)  # so that the last user of a page keeps it

        def take() -> int:
            new_pages.append(next(spare, -1))
            return new_pages[-1]

        # The longest user of a page comes last and keeps it, since a shorter one would overwrite the others' tokens.
        for name, count in sorted(zip(names, counts, strict=True), key=lambda pair: holdings[pair[0]].lengths[layer]):
            row, lengths, longest, latest, forked_after = holdings[name]
            start, stop = lengths[layer], lengths[layer] + count
            for at in range(start // self.block_size, ceil_div(stop, self.block_size)) if count else ():
                if at == len(row):
                    row += tuple(take() for _ in range(at, ceil_div(stop, self.block_size)))
                    break
                if self.users[row[at]] - leavers[row[at]] > 1:
                    leavers[row[at]] += 1
                    copies.append((row[at], take()))
                    row = (*row[:at], new_pages[-1], *row[at + 1 :])
            grown = list(lengths)
            grown[layer], longest = stop, stop if stop > longest else longest
            holdings[name] = Holding(row, tuple(grown), longest, layer if count else latest, forked_after)
        if len(new_pages) > len(self.unused):
            raise MemoryError(
                f"the cache is out of pages: these tokens need {len(new_pages)} more, and {len(self.unused)} of "
                f"{self.count} are free. Nothing was appended; free a sequence, or make a cache with more pages"
            )
        return Growth(holdings, new_pages, copies)

    def commit(self, growth: Growth) -> None:
        del self.unused[len(self.unused) - len(growth.new_pages) :]
        for page in growth.new_pages:
            self.users[page] = 1
        for shared, _ in growth.copies:
            self.users[shared] -= 1
        self.holdings |= growth.holdings

    def fork(self, parent: Hashable, child: Hashable, length: int | None) -> None:
        if child in self.holdings:
            raise ValueError(f"the cache already has a sequence {child!r}; free it, or give the fork another name")
        held = self.of(parent) if length is None else self._prefix(parent, length)
        self.holdings[child] = held._replace(forked_after=min(held.forked_after, held.latest))
        for page in held.pages:
            self.users[page] += 1

    def truncate(self, name: Hashable, length: int) -> None:
        kept = self._prefix(name, length)
        self._release(self.holdings[name].pages[len(kept.pages) :])
        self.holdings[name] = kept

    def free(self, name: Hashable) -> None:
        self._release(self.of(name).pages)
        del self.holdings[name]

    def _prefix(self, name: Hashable, length: int) -> Holding:
        """What a sequence holds of its first `length` tokens. A layer that has fewer keeps them all."""
        held, length = self.of(name), check_integer("length", length, 0)
        if length > held.longest:
            raise ValueError(f"length is {length}, but {name!r} has only {held.longest} tokens")
        if length <= min(held.lengths):  # no layer lags any more, so no step is under way
            held = held._replace(latest=self.nothing.latest, forked_after=self.nothing.forked_after)
        lengths = tuple(min(tokens, length) for tokens in held.lengths)
        return held._replace(pages=held.pages[: ceil_div(length, self.block_size)], lengths=lengths, longest=length)

    def _release(self, pages: Row) -> None:
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self.unused.append(page)


def _common_pages(rows: list[Row]) -> int:
    """All rows start with the pages that the first and the last in sorted order start with."""
    first, last = min(rows), max(rows)
    return next((at for at, page in enumerate(first) if page != last[at]), len(first))
