"""A CPU platform for vLLM's ordinary wheel, which has no compiled CPU ops. Triton's interpreter runs its kernels."""

import torch
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Asks the back end as CUDA's platform does, but lets fp32 pass, in which results can be compared closely."""
        backend, asked = selected_backend.get_class(), attn_selector_config._replace(dtype=torch.bfloat16)._asdict()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **asked):
            raise ValueError(reasons)
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """CpuPlatform turns these off for its own MLA kernel."""
        chunks, caches = vllm_config.scheduler_config, vllm_config.cache_config
        kept = chunks.enable_chunked_prefill, chunks.max_num_batched_tokens, caches.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        chunks.enable_chunked_prefill, chunks.max_num_batched_tokens, caches.enable_prefix_caching = kept


def path():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    add_tensor_methods = interpreter._patch_lang_tensor

    def with_index(tensor, scope):  # Triton 3.6 calls int() on a vector of one element, which NumPy 2.4 refuses
        add_tensor_methods(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = with_index
    return f"{__name__}.Platform"
