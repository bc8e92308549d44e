"""The environment variables that are on or off."""

import os

# Warm calls ask too, and os.environ takes a microsecond to miss. This is the dict of bytes behind it.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


def is_switched_on(variable: str) -> bool:
    value = _environment.get(variable.encode())
    return value is not None and value.lower() not in (b"", b"0", b"false", b"no", b"off")
