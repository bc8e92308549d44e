"""The errors that are not about a call's arguments, which raise TypeError or ValueError, and shared wording."""

from collections.abc import Iterable

INSTALL_HINT = (
    'Install the extra for your GPU: pip install "rtc-attn[cuda13]" (NVIDIA driver 580 or later), '
    '"rtc-attn[cuda12]" or "rtc-attn[rocm]".'
)


class SetupError(RuntimeError):
    """The driver, CuPy or a compiler is missing or does not suit the others, or the GPU is not supported."""


class CompileError(RuntimeError):
    """A kernel did not compile, or is not in the cache while compiling is forbidden."""


def listed(choices: Iterable[object]) -> str:
    """Choices as they read in a message: "a, b or c"."""
    *others, last = (str(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last
