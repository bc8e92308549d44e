"""A decode step of DeepSeek V3.2's attention, at its real sizes and in one graph."""

import numpy as np
import pytest

from rtc_attn import mla_prolog, select_keys, sparse_mla_attention
from tests.support import oracle
from tests.support.backends import make_backend
from tests.support.oracle import BF16

BATCH, HEADS, TOPK, BLOCK_SIZE, PAGES, SCALE = 4, 128, 2048, 64, 128, 192**-0.5


@pytest.mark.gpu
def test_the_prolog_the_selection_and_attention_replay_with_new_lengths():
    make_backend("torch")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    def normal(*shape, std=1.0, dtype=torch.bfloat16):
        return (torch.randn(shape, device="cuda") * std).to(dtype)

    weights = {"w_dq": normal(7168, 1536, std=7168**-0.5), "w_dkv": normal(7168, 576, std=7168**-0.5)}
    weights |= {"w_uq": normal(1536, HEADS * 192, std=1536**-0.5), "w_uk": normal(HEADS, 128, 512, std=512**-0.5)}
    weights |= {"q_gamma": 1 + normal(1536, std=0.1), "kv_gamma": 1 + normal(512, std=0.1)}
    x, cos, sin, cache = (
        normal(BATCH, 7168),
        normal(BATCH, 64),
        normal(BATCH, 64),
        normal(BATCH * PAGES, BLOCK_SIZE, 576),
    )
    index_q, index_k = (
        normal(*size, dtype=torch.float8_e4m3fn) for size in ((BATCH, 64, 128), (*cache.shape[:2], 128))
    )
    head_weights = normal(BATCH, 64, dtype=torch.float32)
    table = torch.randperm(BATCH * PAGES, device="cuda").view(BATCH, PAGES).int()
    lengths = torch.ones(BATCH, dtype=torch.int32, device="cuda")

    def slots_of(positions):
        return table.gather(1, positions.long() // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE

    def step():
        q, *_ = mla_prolog(x, cos=cos, sin=sin, slots=slots_of(lengths[:, None] - 1)[:, 0], kv_cache=cache, **weights)
        indices = select_keys(index_q, index_k, head_weights, table, lengths, topk=TOPK)
        return q, indices, sparse_mla_attention(q, cache, indices, block_table=table, scale=SCALE)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q, indices, out = step()
    for new_lengths in ([8192, 1, 2049, 5000], [100, 7777, 2048, 5001]):
        lengths.copy_(torch.tensor(new_lengths))
        x.normal_()
        graph.replay()
        slots = slots_of(torch.arange(PAGES * BLOCK_SIZE, device="cuda").expand(BATCH, -1))
        for b, length in enumerate(new_lengths):
            dots = index_q[b].double() @ index_k.double().flatten(0, 1)[slots[b, :length]].T
            scores, chosen = (head_weights[b].double() @ dots.relu()).cpu().numpy(), indices[b, :length].cpu().numpy()
            assert len(set(chosen)) == min(length, TOPK)
            assert (
                scores[chosen].min() >= np.delete(scores, chosen).max(initial=-np.inf) - 2**-10 * np.abs(scores).max()
            )
            keys = cache.flatten(0, 1)[slots[b, chosen], None].double().cpu().numpy()
            query = torch.cat(q, dim=-1)[None, b].double().cpu()
            got = out[None, b].float().cpu().numpy().astype(BF16)
            oracle.assert_attends(got, query.numpy(), keys, keys[..., :512], BF16, scale=SCALE)
