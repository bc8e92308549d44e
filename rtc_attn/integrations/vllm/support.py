"""What both back ends tell vLLM that they can serve, and their refusals when an engine starts."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from rtc_attn.integrations.vllm import member_of
from rtc_attn.integrations.vllm.kv_cache import NVFP4


class BaseBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return str(member_of(AttentionBackendEnum).name)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) >= (7, 5)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def check_engine() -> None:
    """Refuses the settings that vLLM does not ask a back end about."""
    config = get_current_vllm_config()
    model = config.model_config
    if model is not None and model.is_diffusion:
        raise ValueError(
            "rtc-attn cannot serve diffusion models, which mix causal and bidirectional requests in a step"
        )
    if model is not None and getattr(model, "rswa_window", None) is not None:
        raise ValueError("rtc-attn cannot serve R-SWA, a sliding window that keeps the prompt visible")
    if config.cache_config.cache_dtype == NVFP4 and config.kv_transfer_config is not None:
        raise ValueError("rtc-attn cannot serve an nvfp4 cache with a KV connector, which may divide a page by heads")
    divides_prompts = config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    if envs.VLLM_BATCH_INVARIANT and divides_prompts:
        raise ValueError(
            "VLLM_BATCH_INVARIANT is set, but other requests decide where a prompt is divided into steps, and "
            "rtc-attn's rounding depends on that. Pass --no-enable-chunked-prefill --no-enable-prefix-caching"
        )
    if envs.VLLM_BATCH_INVARIANT and model is not None and model.use_mla and config.num_speculative_tokens:
        raise ValueError(
            "VLLM_BATCH_INVARIANT is set, but with MLA the other requests decide which kernel gets a request's "
            "speculative tokens. Leave out --speculative-config"
        )
