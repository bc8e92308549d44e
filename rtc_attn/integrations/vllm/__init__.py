"""The attention back end for vLLM. Installing rtc-attn registers it, and `--attention-backend RTC_ATTN` selects it.

vLLM runs `register` in every process that it starts, so this file imports none of the back end.
"""

import importlib
from typing import Any

__all__: list[str] = []

NAME = "RTC_ATTN"


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for backends, add, path in (
        (AttentionBackendEnum, register_backend, f"{__name__}.Backend"),
        (MLAPrefillBackendEnum, register_mla_prefill_backend, f"{__name__}.mla.RtcMlaPrefill"),
    ):
        if hasattr(backends, "register") and NAME not in backends.__members__:  # vLLM 0.26 allows no new name
            backends.register(NAME, path)
        if not backends.CUSTOM.is_overridden():
            add(backends.CUSTOM, path)


def member_of(backends: Any) -> Any:
    """Our entry in one of vLLM's enums of back ends."""
    return backends.__members__.get(NAME, backends.CUSTOM)


def __getattr__(name: str) -> Any:
    """`Backend` is the class for the model that is being loaded. vLLM needs a separate one for MLA."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        return importlib.import_module(f"{__name__}.mla").RtcMlaBackend
    return importlib.import_module(f"{__name__}.backend").RtcAttentionBackend
