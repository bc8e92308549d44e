"""The disk cache: one file per entry, named by its key.

An entry is the binary, then JSON about it, the JSON's length, a SHA-256 of all that and a magic word. Loaders
ignore what follows the binary. Entries appear by atomic rename and there are no locks: processes that race
build the same thing twice, and one that is killed holds nobody up.
"""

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

from rtc_attn.core.files import write_atomically
from rtc_attn.errors import SetupError
from rtc_attn.jit import sources

logger = logging.getLogger("rtc_attn")

MAGIC = b"RTCATTN1"
_NAME = re.compile(r"(?P<kernel>\w+)-[0-9a-f]{32}\.bin(\.\w+\.tmp)?")  # of an entry or its draft
_GPU_ELF = re.compile(rb"\x7fELF.{14}[\xbe\xe0]\0", re.DOTALL)  # e_machine is EM_CUDA or EM_AMDGPU


@dataclass(frozen=True)
class Entry:
    path: Path
    code: bytes
    about: dict[str, Any]


def directory() -> Path:
    """Raises a SetupError if it would lie in a home folder that does not exist."""
    shared = os.environ.get("XDG_CACHE_HOME", "")
    base = shared if shared.startswith(("/", "~")) else "~/.cache"  # XDG's rule is to ignore a relative path
    folder = os.environ.get("RTC_ATTN_CACHE_DIR") or f"{base}/rtc-attn"
    if not folder.startswith("~"):
        return Path(folder).absolute()
    user, _, rest = folder.partition("/")
    home = "" if user == "~" and os.environ.get("HOME") == "" else os.path.expanduser(user)
    if not (os.path.isabs(home) and os.path.isdir(home)):
        cause = "is unknown" if home in ("", user) else f"is {home}, which is not a folder"
        raise SetupError(f"The kernel cache {folder} needs a home, and {user} {cause}. Set RTC_ATTN_CACHE_DIR.")
    return Path(f"{home}/{rest}")


def name_of(kernel: str, key: str) -> str:
    return f"{kernel}-{key[:32]}.bin"


def find(name: str) -> Entry | None:
    try:
        return read(directory() / name)
    except SetupError:
        return None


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


def write(name: str, code: bytes, about: dict[str, Any]) -> Entry:
    """Publish an entry, or raise a SetupError."""
    folder = directory()
    try:
        if not os.environ.get("RTC_ATTN_CACHE_DIR"):
            folder.parent.mkdir(parents=True, exist_ok=True)  # ~/.cache is not ours to open to others
        _make_directory(folder)
        return _publish(folder / name, code, about)
    except OSError as error:
        reason = error.strerror
        raise SetupError(f"Cannot write to the kernel cache {folder} ({reason}). Set RTC_ATTN_CACHE_DIR.") from error


def write_temporary(name: str, code: bytes, about: dict[str, Any]) -> Entry:
    """An entry outside the cache, which goes when this process ends."""
    return _publish(_temporary_directory(os.getpid()) / name, code, about)


def _publish(path: Path, code: bytes, about: dict[str, Any]) -> Entry:
    text = json.dumps(about).encode()
    body = code + text + len(text).to_bytes(4, "little")
    write_atomically(path, body + hashlib.sha256(body).digest() + MAGIC, 0o644)
    return Entry(path, code, about)


def _make_directory(path: Path) -> None:
    """Folders that we create are world-readable, whatever the umask, so another user can serve from them."""
    if not path.is_dir():
        _make_directory(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            path.chmod(path.stat().st_mode | 0o755)


@functools.cache
def _temporary_directory(pid: int) -> Path:
    """One for each process, since a forked child may end before its parent or after it."""
    from multiprocessing.util import Finalize  # unlike atexit, it also runs in multiprocessing's children

    # A full disk often holds the temporary folder too, so memory comes first.
    path = tempfile.mkdtemp(prefix="rtc-attn-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    Finalize(None, shutil.rmtree, [path], {"ignore_errors": True}, exitpriority=0)
    return Path(path)


def _is_ours(path: Path) -> bool:
    """Others name files by a hash too, so the content decides."""
    name = _NAME.fullmatch(path.name)
    try:
        if not name or path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(20)
            file.seek(max(0, path.stat().st_size - len(MAGIC)))
            if file.read() == MAGIC:
                return True
    except OSError:
        return False
    # One that was cut short has lost the magic word.
    return any(sources.ROOT.rglob(f"{name['kernel']}.cu")) and (not start or bool(_GPU_ELF.match(start)))


def _our_files() -> list[Path]:
    folder = directory()
    return sorted(filter(_is_ours, folder.iterdir())) if folder.is_dir() else []


def entry_paths() -> list[Path]:
    return [path for path in _our_files() if path.suffix == ".bin"]


def clear() -> int:
    """Remove the entries and abandoned drafts, and nothing else. Returns how many files went."""
    paths = _our_files()
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)
