"""The back end for multi-head and grouped-query attention: decoders, encoders and cross attention."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import rtc_attn
from rtc_attn.core import nvfp4
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_HEAD_DIM, head_dim_multiple
from rtc_attn.errors import listed
from rtc_attn.integrations.vllm.kv_cache import (
    NVFP4,
    PER_LAYER_SCALES,
    PER_TOKEN_SCALES,
    SCALE_BYTES,
    UNQUANTIZED,
    CacheViews,
    quantized_dtype,
    split_cache,
)
from rtc_attn.integrations.vllm.metadata import RtcMetadata, RtcMetadataBuilder
from rtc_attn.integrations.vllm.plans import PlanSizes
from rtc_attn.integrations.vllm.support import BaseBackend, check_engine
from rtc_attn.ops.attention.prefill_config import MAX_HOPPER_HEAD_DIM


class RtcAttentionBackend(BaseBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*UNQUANTIZED, *PER_LAYER_SCALES]
    if hasattr(BaseBackend, "customize_spec"):  # in vLLM 0.26 a back end cannot size a row
        supported_kv_cache_dtypes += [*PER_TOKEN_SCALES, NVFP4]

    @staticmethod
    def get_impl_cls() -> type:
        return RtcAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return RtcMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        mode, channels = spec.kv_quant_mode, spec.head_size + spec.head_size_v
        if spec.state_content_bytes is not None or not (mode.is_per_token_head or mode.is_nvfp4):
            return spec
        return replace(spec, state_content_bytes=nvfp4.row_bytes(channels) if mode.is_nvfp4 else channels + SCALE_BYTES)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        """Only vLLM 0.26 asks for the shape and the order of its axes."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if include_num_layers_dimension:
            raise NotImplementedError  # vLLM then keeps each layer's pages apart
        return (0, 1, 2, 3) if get_kv_cache_layout() == "HND" else (0, 2, 1, 3)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % head_dim_multiple(Dtype.fp16) == 0 and head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_combination(cls, head_size: int, dtype: Any, kv_cache_dtype: str | None, *_: Any, **__: Any) -> Any:
        multiple = head_dim_multiple(Dtype.nvfp4 if kv_cache_dtype == NVFP4 else Dtype.fp8_e4m3)
        if head_size % multiple and kv_cache_dtype not in (None, *UNQUANTIZED):
            return f"the head size is {head_size}; a cache in {kv_cache_dtype} needs a multiple of {multiple}"
        return None

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def _supports_it(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_non_causal = _supports_it
    supports_mm_prefix = supports_per_head_quant_scales = _supports_it


def wants_fp8_queries(kv_cache_dtype: str, head_size: int) -> bool:
    """Whether prefill would then multiply in FP8. That kernel is Hopper's, and stores bf16."""
    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    fits = head_size <= MAX_HOPPER_HEAD_DIM and torch.get_default_dtype() is torch.bfloat16  # the model's, as it loads
    return kv_cache_dtype in ("fp8", "fp8_e4m3") and is_hopper and fits


class RtcAttentionImpl(AttentionImpl):
    """One layer. vLLM calls `do_kv_cache_update` and then `forward`, inside custom ops of its own."""

    requires_unquantized_query = True  # beside an FP8 one, which would cost decode a conversion

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Any = None,
        chunk_lookback: int = -1,  # vLLM itself refuses any other value
        **others: Any,
    ) -> None:
        check_engine()
        if unknown := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"rtc-attn cannot serve an attention layer with {listed(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        is_decoder = attn_type == AttentionType.DECODER  # vLLM's cross attention cannot pass on the unquantised q
        self.supports_quant_query_input = is_decoder and wants_fp8_queries(kv_cache_dtype, head_size)
        self.sinks = sinks  # its values are loaded later
        self._window_left = None if sliding_window is None else sliding_window - 1
        self._format: dict[str, Any] = {"layout": "HND", "kv_format": NVFP4 if kv_cache_dtype == NVFP4 else None}
        self._keywords: dict[str, Any] = {
            "scale": self.scale,
            "softcap": logits_soft_cap,
            "alibi_slopes": None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32),
            # Both sides, for bidirectional layers. The causal rule closes the right one.
            "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        self._plan_sizes: PlanSizes | None = None
        self._kv_view_cache: tuple[Any, CacheViews] | None = None  # under this name, vLLM drops it with the cache

    def size_plan(self, layer: Any) -> PlanSizes:
        """The builder calls this, since only the layer knows V's head size and the model's dtype."""
        kv_dtype = quantized_dtype(self.kv_cache_dtype) or layer.dtype
        sizes = self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v
        self._plan_sizes = PlanSizes(*sizes, kv_dtype, self._keywords["window"])
        return self._plan_sizes

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        if not self.has_cache or kv_cache.numel() == 0:
            return
        if key.shape[0] != (tokens := slot_mapping.shape[0]):  # padded to the size of a graph
            key, value = key[:tokens], value[:tokens]
        k, v, k_scale, v_scale = self._cache_views(layer, kv_cache)
        finds_scales = self.kv_cache_dtype in PER_TOKEN_SCALES
        rtc_attn.append_kv(
            key,
            value,
            k,
            v,
            slot_mapping,
            k_scale=k_scale,
            v_scale=v_scale,
            dynamic_scales=finds_scales,
            **self._format,
        )

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: RtcMetadata | None,
        output: Any,
        output_scale: Any = None,
        output_block_scale: Any = None,
        unquantized_query: Any = None,
    ) -> Any:
        """q, k, v and the output are [T, H, D]. vLLM passes output scales only to back ends that ask for them."""
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.fill_(0)
        if not self.has_cache:
            self._encode(query, key, value, attn_metadata, output)
            return output

        step = attn_metadata
        # FP8 products pay only in prefill, and their rounding must not depend on what else a batch holds.
        if unquantized_query is not None and (step.is_decode or self._keywords["batch_invariant"]):
            query = unquantized_query
        k, v, k_scale, v_scale = self._cache_views(layer, kv_cache)
        keywords = {"k_scale": k_scale, "v_scale": v_scale, "sinks": self.sinks, **self._format, **self._keywords}
        if query.element_size() == 1:
            keywords["q_scale"] = layer._q_scale
        rtc_attn.paged_attention(
            query,
            k,
            v,
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            causal=step.causal,
            out=output,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=None if step.is_decode else step.max_seq_len,
            plan=step.plans.get(self._plan_sizes) if self._plan_sizes else None,
            **keywords,
        )
        if step.spans and layer.use_mm_prefix:
            batch = step.span_batch(self._window_left, layer.mm_prefix_clamp_sliding_window)
            keywords |= batch.keywords
            output[batch.rows] = rtc_attn.paged_attention(query[batch.rows], k, v, out_dtype=output.dtype, **keywords)
        return output

    def _encode(self, query: Any, key: Any, value: Any, step: RtcMetadata, output: Any) -> None:
        rtc_attn.attention(
            query,
            key,
            value,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=step.query_start_loc,
            sinks=self.sinks,
            out=output,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_query_len,
            **self._keywords,
        )

    def _cache_views(self, layer: Any, kv_cache: Any) -> CacheViews:
        """With the scales that apply. The views are kept, since making them takes as long as a call."""
        memory = kv_cache.data_ptr(), kv_cache.shape
        if self._kv_view_cache is None or self._kv_view_cache[0] != memory:
            self._kv_view_cache = memory, split_cache(kv_cache, self.kv_cache_dtype, self.head_size)
        views = self._kv_view_cache[1]
        if self.kv_cache_dtype in (*PER_LAYER_SCALES, NVFP4):
            return CacheViews(views.k, views.v, layer._k_scale, layer._v_scale)
        return views
