"""Our modules under FlashAttention's import names, for code that cannot be edited."""

from __future__ import annotations

import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rtc_attn.compat import flash_attn, flash_attn_2
from rtc_attn.compat.flash_attn_2 import bert_padding, flash_attn_interface

_MODULES = {
    "flash_attn": flash_attn_2,
    "flash_attn.bert_padding": bert_padding,
    "flash_attn.flash_attn_interface": flash_attn_interface,
    "flash_attn_interface": flash_attn,
}


def alias_flash_attn() -> None:
    """Make `import flash_attn` give `compat.flash_attn_2`, and `import flash_attn_interface` give `compat.flash_attn`.

    It holds for the rest of this process, and hides a FlashAttention that is installed. Call it before importing the
    code that uses FlashAttention, which often looks for it only once. Calling it again changes nothing.

    `importlib.util.find_spec` then finds both, and `importlib.metadata` lists the distributions flash-attn and
    flash-attn-3. Of the submodules, `flash_attn.bert_padding` and `flash_attn.flash_attn_interface` exist.

    Returns:
        None.

    Raises:
        RuntimeError: another module has been imported under one of these names. Nothing is changed then.

    Example:
        >>> import rtc_attn.compat
        >>> rtc_attn.compat.alias_flash_attn()
        >>> import flash_attn
        >>> flash_attn is rtc_attn.compat.flash_attn_2
        True
    """
    for name, ours in _MODULES.items():
        if (other := sys.modules.get(name)) not in (None, ours):
            raise RuntimeError(
                f"{name} is already imported, as {other!r}, and its users would keep it; alias_flash_attn() needs to "
                "be called before that import"
            )
    sys.modules.update(_MODULES)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _AliasDistribution(importlib.metadata.Distribution):
    """The metadata that an installed package would have."""

    def __init__(self, name: str, version: str, module: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: An alias of rtc-attn\n",
            "top_level.txt": f"{module}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _AliasFinder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: object) -> None:
        """The modules are in `sys.modules`, where `import` and `find_spec` look first."""

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = re.sub(r"[-_.]+", "_", getattr(context, "name", None) or "").lower()
        for name, version, module in (
            ("flash_attn", flash_attn_2.__version__, "flash_attn"),
            ("flash_attn_3", "3.0.0", "flash_attn_interface"),
        ):
            if wanted in ("", name):
                yield _AliasDistribution(name, version, module)


_FINDER = _AliasFinder()
