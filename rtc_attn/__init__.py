"""LLM attention for NVIDIA and AMD GPUs, compiled at run time."""

import importlib
import os
import re
import sys

if sys.platform == "win32":
    raise ImportError("rtc-attn runs on Linux. On Windows, install it under WSL 2.")

__version__ = "0.1.0"

# NumPy and ml_dtypes take up to a second to import, so a name is loaded when it is first used.
# __init__.pyi lists the names, each with its module.
with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as _stub:
    _HOMES = {name: home for home, name in re.findall(r"(?m)^from (\S+) import (\w+) as", _stub.read())}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__} - {"importlib", "os", "re", "sys"})
