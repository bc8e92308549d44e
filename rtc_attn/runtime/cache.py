"""The disk cache: one file an entry, named by its key.

An entry is the binary, then JSON about it, the JSON's length, a SHA-256 of all that and a magic word. Loaders
ignore what follows the binary. Entries appear by atomic rename and there are no locks: processes that race
build the same thing twice, and one that is killed holds nobody up.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

logger = logging.getLogger("rtc_attn")

MAGIC = b"RTCATTN1"
_ENTRY_NAME = re.compile(r"\w+-[0-9a-f]{32}\.bin")
_OUR_NAMES = re.compile(_ENTRY_NAME.pattern + r"(\.\w+\.tmp)?")


@dataclass(frozen=True)
class Entry:
    path: Path
    code: bytes
    about: dict[str, Any]


def directory() -> Path:
    chosen = os.environ.get("RTC_ATTN_CACHE_DIR")
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rtc-attn")
    return Path(os.path.expanduser(chosen or default)).absolute()


def path_of(kernel: str, key: str) -> Path:
    return directory() / f"{kernel}-{key[:32]}.bin"


def read(path: Path) -> Entry | None:
    """The entry, or None if it is absent or damaged."""
    for _ in range(2):  # on a network file system, a read can fail while a peer replaces the file
        try:
            data = path.read_bytes()
            break
        except OSError:
            continue
    else:
        return None
    body, digest, magic = data[:-40], data[-40:-8], data[-8:]
    if magic != MAGIC or hashlib.sha256(body).digest() != digest:
        logger.warning("The cache entry %s is damaged", path)
        return None
    code_end = len(body) - 4 - int.from_bytes(body[-4:], "little")
    return Entry(path, body[:code_end], json.loads(body[code_end:-4]))


def write(path: Path, code: bytes, about: dict[str, Any]) -> Entry:
    """Publish an entry at `path`, or in a temporary folder if that fails."""
    text = json.dumps(about).encode()
    body = code + text + len(text).to_bytes(4, "little")
    data = body + hashlib.sha256(body).digest() + MAGIC
    try:
        _publish(path, data)
    except OSError as error:
        logger.warning("Cannot write to the kernel cache %s (%s); using a temporary file", path.parent, error)
        path = _temporary_directory() / path.name
        _publish(path, data)
    return Entry(path, code, about)


def _make_directory(path: Path) -> None:
    """Folders that we create are world-readable, whatever the umask, so another user can serve from them."""
    if not path.is_dir():
        _make_directory(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            path.chmod(path.stat().st_mode | 0o755)


def _publish(path: Path, data: bytes) -> None:
    _make_directory(path.parent)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=path.name + ".", suffix=".tmp")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.chmod(draft, 0o644)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@functools.cache
def _temporary_directory() -> Path:
    # A full disk often holds the temporary folder too, so memory comes first.
    path = tempfile.mkdtemp(prefix="rtc-attn-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def _files(pattern: re.Pattern[str]) -> list[Path]:
    folder = directory()
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name)) if folder.is_dir() else []


def entry_paths() -> list[Path]:
    return _files(_ENTRY_NAME)


def clear() -> int:
    """Remove the entries and abandoned drafts, and nothing else. Returns how many files went."""
    paths = _files(_OUR_NAMES)
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)
