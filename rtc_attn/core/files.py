"""Writing a file so that it is never seen half written."""

from __future__ import annotations

import os
from pathlib import Path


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
