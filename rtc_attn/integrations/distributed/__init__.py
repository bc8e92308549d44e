"""Context parallelism on torch.distributed, for sequences that outgrow one GPU."""

from rtc_attn.integrations.distributed.decode import sharded_mla_attention, sharded_paged_attention
from rtc_attn.integrations.distributed.layout import shard, unshard
from rtc_attn.integrations.distributed.prefill import ring_attention, rotated_attention
from rtc_attn.integrations.distributed.ranks import check_ranks

__all__ = [
    "check_ranks",
    "ring_attention",
    "rotated_attention",
    "shard",
    "sharded_mla_attention",
    "sharded_paged_attention",
    "unshard",
]
