"""What vLLM builds once per step, for all layers of a group."""

from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from rtc_attn.integrations.vllm.plans import Plans, PlanSizes
from rtc_attn.integrations.vllm.spans import Span, SpanBatch, spans_of
from rtc_attn.ops.attention.plan import DecodePlan


@dataclass
class RtcMetadata:
    """Its members have the names that vLLM's own back ends use, since its speculators look them up."""

    num_actual_tokens: int
    query_start_loc: Any
    seq_lens: Any
    block_table: Any
    slot_mapping: Any
    max_query_len: int
    max_seq_len: int
    causal: bool
    is_decode: bool  # no request has more than one token and its drafts
    plans: dict[PlanSizes, DecodePlan]
    spans: list[Span]
    _span_batches: dict[tuple[int | None, bool], SpanBatch] = field(default_factory=dict)

    def span_batch(self, window_left: int | None, clamps: bool) -> SpanBatch:
        if (window_left, clamps) not in self._span_batches:
            self._span_batches[window_left, clamps] = SpanBatch.of(self.spans, self.block_table, window_left, clamps)
        return self._span_batches[window_left, clamps]


class RtcMetadataBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._plans = Plans(vllm_config, [layer.impl.size_plan(layer) for layer in layers if layer.impl.has_cache])

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        """Lengths are read on the device, so a graph can replay any batch. But image spans add a call to a prompt."""
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_spans else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> RtcMetadata:
        common = common_attn_metadata
        return RtcMetadata(
            num_actual_tokens=common.num_actual_tokens,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            causal=common.causal,
            is_decode=common.max_query_len <= self._plans.longest_q,
            plans=self._plans.update(common.seq_lens, common.max_query_len),
            spans=spans_of(common),
        )

    def update_draft_decode_metadata(self, metadata: RtcMetadata) -> None:
        self._plans.update(metadata.seq_lens, metadata.max_query_len)
