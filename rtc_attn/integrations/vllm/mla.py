"""The back end for MLA.

vLLM divides a step into decodes, which read the latent cache, and prompts, whose keys and values it first projects up.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import rtc_attn
from rtc_attn.integrations.vllm import member_of
from rtc_attn.integrations.vllm.kv_cache import UNQUANTIZED, quantized_dtype
from rtc_attn.integrations.vllm.plans import Plans, PlanSizes
from rtc_attn.integrations.vllm.support import BaseBackend, check_engine
from rtc_attn.ops.attention.plan import DecodePlan


class RtcMlaBackend(BaseBackend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*UNQUANTIZED, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type:
        return RtcMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return RtcMlaMetadataBuilder


@dataclass
class RtcMlaDecodeMetadata(MLACommonDecodeMetadata):
    plans: dict[PlanSizes, DecodePlan]


class RtcMlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._plans = Plans(vllm_config, [layers[name].impl.plan_sizes for name in layer_names])

    def _build_decode(
        self, block_table_tensor: Any, seq_lens_device: Any, num_decode_tokens: int, **_: Any
    ) -> RtcMlaDecodeMetadata:
        plans = self._plans.update(seq_lens_device, num_decode_tokens // seq_lens_device.shape[0])
        return RtcMlaDecodeMetadata(block_table_tensor, seq_lens_device, None, plans)


class RtcMlaImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *args: Any, **keywords: Any) -> None:
        check_engine()
        super().__init__(*args, **keywords)
        config = get_current_vllm_config()
        if config.attention_config.mla_prefill_backend is None:  # the layer reads it next
            config.attention_config.mla_prefill_backend = member_of(MLAPrefillBackendEnum)
        self.supports_quant_query_input = False  # the products are 16-bit, whatever the cache holds
        self._quantized_dtype = quantized_dtype(self.kv_cache_dtype)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        kv_dtype = self._quantized_dtype or config.model_config.dtype
        self.plan_sizes = PlanSizes(self.num_heads, 1, self.head_size, self.kv_lora_rank, kv_dtype, mla=True)

    def do_kv_cache_update(
        self,
        kv_c_normed: Any,
        k_pe: Any,
        kv_cache: Any,
        slot_mapping: Any,
        kv_cache_dtype: str,
        k_scale: Any,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        slots = slot_mapping.flatten()
        kv = kv_c_normed[: len(slots)], k_pe[: len(slots), 0]
        scale = k_scale if self._quantized_dtype and not skip_scale else None
        cache = kv_cache.view(self._quantized_dtype or kv_cache.dtype)
        rtc_attn.append_mla_kv(kv, cache, slots, v_dim=self.kv_lora_rank, k_scale=scale)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Any, attn_metadata: Any, layer: Any) -> tuple[Any, None]:
        """q is [T, Hq, W] or the pair (q_nope, q_rope), with the same number of tokens for each request."""
        decode: RtcMlaDecodeMetadata = attn_metadata.decode
        by_request = (decode.seq_lens.shape[0], -1)
        out = rtc_attn.mla_attention(
            tuple(part.unflatten(0, by_request) for part in q) if isinstance(q, tuple) else q.unflatten(0, by_request),
            kv_c_and_k_pe_cache,
            decode.block_table,
            decode.seq_lens,
            scale=self.scale,
            v_dim=self.kv_lora_rank,
            k_scale=layer._k_scale if self._quantized_dtype else None,
            batch_invariant=self._batch_invariant,
            plan=decode.plans.get(self.plan_sizes),
        )
        return out.flatten(0, 1), None


class RtcMlaPrefill(MLAPrefillBackend):
    """vLLM attends to a prompt's new tokens and to each chunk of its cached ones, and merges the results."""

    @staticmethod
    def get_name() -> str:
        return str(member_of(MLAPrefillBackendEnum).name)

    def run_prefill_new_tokens(
        self, q: Any, k: Any, v: Any, return_softmax_lse: bool, out: Any = None, output_scale: Any = None
    ) -> Any:
        """vLLM passes `out` and its scale only to back ends that ask for them."""
        prompts = self._prefill_metadata
        lengths = prompts.query_start_loc, prompts.max_query_len
        return self._attend(q, k, v, lengths, lengths, causal=True, return_lse=return_softmax_lse)

    def run_prefill_context_chunk(self, q: Any, k: Any, v: Any, chunk: Any = None, chunk_idx: int = 0, **_: Any) -> Any:
        if chunk is None:  # vLLM 0.26 gives its number
            prompts = self._prefill_metadata
            context = prompts.chunked_context
            queries = prompts.query_start_loc, prompts.max_query_len
            keys = context.cu_seq_lens[chunk_idx], context.max_seq_lens[chunk_idx]
        else:
            queries, keys = (chunk.query_start_loc, chunk.max_query_len), (chunk.cu_seq_lens, chunk.max_seq_len)
        return self._attend(q, k, v, queries, keys, causal=False, return_lse=True)

    def _attend(
        self, q: Any, k: Any, v: Any, queries: tuple[Any, int], keys: tuple[Any, int], causal: bool, return_lse: bool
    ) -> Any:
        """`queries` and `keys` are each the sequences' starts and their greatest length. vLLM's LSE is [Hq, T]."""
        result = rtc_attn.attention(
            q,
            k,
            v,
            cu_seqlens_q=queries[0],
            cu_seqlens_k=keys[0],
            max_seqlen_q=queries[1],
            max_seqlen_k=keys[1],
            causal=causal,
            scale=self.scale,
            out_dtype=self._prefill_metadata.output_dtype,
            return_lse=return_lse,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )
        return (result[0], result[1].T.contiguous()) if return_lse else result
