"""The errors that are not about a call's arguments, which raise TypeError or ValueError, and shared wording."""

from collections.abc import Iterable

INSTALL_HINT = (
    'Install the extra for your GPU: pip install "rtc-attn[cuda13]" (NVIDIA driver 580 or later), '
    '"rtc-attn[cuda12]" or "rtc-attn[rocm]".'
)


class SetupError(RuntimeError):
    """The driver, CuPy or a compiler is missing or does not suit the others, or the GPU is not supported.

    It is also raised if the kernel cache cannot be written. The command `rtc-attn info` shows what is missing.

    Example:
        >>> import rtc_attn
        >>> try:
        ...     rtc_attn.Kernels.of_shape("sm_50", head_dim=128)
        ... except rtc_attn.SetupError as error:
        ...     message = str(error)
        >>> message.split(".")[0]
        'rtc-attn does not support the GPU architecture sm_50'
    """


class CompileError(RuntimeError):
    """A kernel failed to compile, or it is not cached and RTC_ATTN_NO_COMPILE=1 forbids compiling it.

    After a failure, such as a mistake in the expressions of a `Variant`, the message holds the compiler's log.

    Example:
        >>> import rtc_attn
        >>> issubclass(rtc_attn.CompileError, RuntimeError)
        True
    """


def listed(choices: Iterable[object]) -> str:
    """Choices as they read in a message: "a, b or c"."""
    *others, last = (str(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last
