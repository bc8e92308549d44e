"""What ranks tell each other about a call. It goes through the group's store, so no GPU takes part or is waited for."""

from __future__ import annotations

import weakref
from typing import Any


class Notes:
    """This rank's side of a group. Ranks count their calls alike, and a call's number is the key to its notes."""

    def __init__(self, group: Any) -> None:
        self._store, self._rank, self._size = group.get_group_store(), group.rank(), group.size()
        self._calls = 0
        self._posted: list[str] = []
        self.agreed: object = None  # the terms of the last call, if all ranks had them

    def skip(self) -> None:
        self._calls += 1

    def post(self, note: str) -> None:
        self._calls += 1
        self._posted.append(self._key(self._rank))
        self._store.set(self._posted[-1], note)
        self.agreed = None

    def exchange(self, note: str) -> list[str]:
        """The notes of all ranks."""
        self.post(note)
        try:
            notes = self._store.multi_get([self._key(rank) for rank in range(self._size)])
        except RuntimeError as error:  # the store's timeout
            raise RuntimeError(
                f"rank {self._rank} has {note}, and has not heard the same from all others. One has stopped, or has "
                "kept the shapes of its last call; RTC_ATTN_CHECK=1 on all ranks shows which"
            ) from error
        while len(self._posted) > 1:  # all ranks have come to this call, and so have read the earlier notes
            self._store.delete_key(self._posted.pop(0))
        return [note.decode() for note in notes]

    def _key(self, rank: int) -> str:
        return f"rtc_attn/{self._calls}/{rank}"


_NOTES: weakref.WeakKeyDictionary[Any, Notes] = weakref.WeakKeyDictionary()


def notes_of(group: Any) -> Notes:
    return _NOTES.get(group) or _NOTES.setdefault(group, Notes(group))
