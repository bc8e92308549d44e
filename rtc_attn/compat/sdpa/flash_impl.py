"""Our entry in PyTorch's registry of flash attention implementations."""

import warnings

import torch
import torch.nn.attention

from rtc_attn.compat.sdpa.aten import OPERATORS


class Activation:
    """While it lasts, PyTorch's flash back end is ours, and comes first."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for dispatch_key, operators in OPERATORS.items():
                for name, function in operators.items():
                    if hasattr(torch.ops.aten, name):  # older versions lack some
                        self._library.impl(name, torch.no_grad()(function), dispatch_key)
        # A priority order would not last: on Hopper, PyTorch's first call on a GPU resets it to one with cuDNN first.
        self._had_flash, self._had_cudnn = (
            torch.backends.cuda.flash_sdp_enabled(),
            torch.backends.cuda.cudnn_sdp_enabled(),
        )
        torch.backends.cuda.enable_flash_sdp(True)
        torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        """What `restore_flash_attention_impl` calls."""
        self._library._destroy()
        torch.backends.cuda.enable_flash_sdp(self._had_flash)
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)


def register() -> None:
    """Does nothing on a PyTorch that has no such registry."""
    if hasattr(torch.nn.attention, "register_flash_attention_impl"):
        torch.nn.attention.register_flash_attention_impl("rtc_attn", register_fn=Activation)
