"""Image spans, whose tokens see each other in both directions, as in Gemma 3.

The causal call computes all rows. Those in a span are then computed again by a call with no causal rule, in which each
span is a sequence whose keys end where the span does.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.v1.attention.backend import CommonAttentionMetadata


@dataclass(frozen=True)
class Span:
    request: int
    rows: range  # of q: the span's tokens that this step computes
    keys: range  # positions of its tokens, up to the last of those


def spans_of(common: CommonAttentionMetadata) -> list[Span]:
    """Those that have tokens in this step."""
    if not common.mm_req_doc_ranges:
        return []
    starts, lengths = common.query_start_loc_cpu.tolist(), common.seq_lens_cpu_upper_bound.tolist()
    spans = []
    for request, ranges in common.mm_req_doc_ranges.items():
        row_of_key_0 = starts[request + 1] - lengths[request]
        for first, last in ranges:
            keys = range(first, min(last + 1, lengths[request]))
            rows = range(max(row_of_key_0 + first, starts[request]), row_of_key_0 + keys.stop)
            if rows and first < last:
                spans.append(Span(request, rows, keys))
    return spans


@dataclass(frozen=True)
class SpanBatch:
    """The arguments of the second call."""

    rows: Any  # of q and of the output
    keywords: dict[str, Any]

    @staticmethod
    def of(spans: list[Span], block_table: Any, window_left: int | None, clamps: bool) -> SpanBatch:
        """With `clamps` the window also applies within a span. Otherwise a token sees all of its span."""
        may_pick_by_batch = not envs.VLLM_BATCH_INVARIANT  # the two forms round differently
        if window_left is None or clamps or (may_pick_by_batch and all(len(s.keys) <= window_left + 1 for s in spans)):
            return SpanBatch._of_sequences(spans, block_table, window=(window_left, None))

        # No window describes where the keys of these tokens start, so each becomes a sequence with its own start.
        tokens, kv_starts = [], []
        for span in spans:
            for row, position in zip(span.rows, span.keys[-len(span.rows) :], strict=True):
                tokens.append(Span(span.request, range(row, row + 1), span.keys))
                kv_starts.append(max(min(position - window_left, span.keys.start), 0))
        return SpanBatch._of_sequences(
            tokens, block_table, window=None, kv_starts=_on_device_of(block_table, kv_starts)
        )

    @staticmethod
    def _of_sequences(spans: list[Span], block_table: Any, **keywords: Any) -> SpanBatch:
        q_lens = [len(span.rows) for span in spans]
        keywords |= {
            "block_table": block_table[_on_device_of(block_table, [span.request for span in spans])],
            "seq_lens": _on_device_of(block_table, [span.keys.stop for span in spans]),
            "cu_seqlens_q": _on_device_of(block_table, [0, *itertools.accumulate(q_lens)]),
            "max_seqlen_q": max(q_lens),
            "causal": False,
        }
        return SpanBatch(_on_device_of(block_table, [row for span in spans for row in span.rows]), keywords)


def _on_device_of(tensor: Any, values: list[int]) -> Any:
    return torch.tensor(values, device="cpu", pin_memory=tensor.is_cuda).to(tensor.device, non_blocking=True)
