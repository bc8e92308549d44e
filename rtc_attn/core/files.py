"""Writing a file atomically, and reading the JSON files that users hand to the command line."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Through `NAME.RANDOM.tmp` beside it. With no `mode`, the umask decides."""
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: Path, max_bytes: int, what: str) -> str:
    """JSON as editors save it: UTF-8, 16 or 32, with or without a byte order mark."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is over {max_bytes >> 20} MiB, too large for {what}")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16: {error}") from None


def strict_decoder(matters: Callable[[str], object] = lambda key: True) -> json.JSONDecoder:
    """It refuses an object that gives two values to a key that matters."""

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        for key, value in pairs:
            if value is not last[key] and value != last[key] and matters(key):
                raise ValueError(f"{json.dumps(key)} is given twice, as {brief(value)} and {brief(last[key])}")
        return last

    return json.JSONDecoder(object_pairs_hook=members)


def brief(value: object) -> str:
    """A value as it reads in a message."""
    return f"{json.dumps(value):.40}"


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Name the place in what parsing and checking it raise."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{place}: nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
