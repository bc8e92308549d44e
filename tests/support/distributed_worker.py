"""One rank of `test_distributed.py`. All ranks draw the same random numbers, and each checks its own results."""

import contextlib
import itertools
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rtc_attn
from rtc_attn import ColumnMask
from rtc_attn.compat import paddle
from rtc_attn.experimental import Variant
from rtc_attn.integrations import distributed as cp
from rtc_attn.integrations.distributed import notes, ranks, ring
from tests.support import oracle
from tests.support.backends import Torch
from tests.support.column_masks import dense_mask
from tests.support.oracle import BF16, E4M3, FP16

HEADS, KV_HEADS, DIM, PAGE = 4, 2, 64, 16


class World:
    def __init__(self, backend, group=None):
        self.backend, self.group, self.rng, self.failures = backend, group, np.random.default_rng(0), []
        self.rank, self.size, self.put = dist.get_rank(group), dist.get_world_size(group), backend.put

    def normal(self, *shape, dtype=BF16):
        return self.rng.normal(size=shape).astype(dtype)

    def qkv(self, q_len, k_len, batch=2, dtype=BF16, v_dim=DIM):
        shapes = (q_len, HEADS, DIM), (k_len, KV_HEADS, DIM), (k_len, KV_HEADS, v_dim)
        return [self.normal(batch, *shape, dtype=dtype) for shape in shapes]

    def own(self, length):
        chunks = np.arange(length).reshape(2 * self.size, -1)
        return np.concatenate([chunks[self.rank], chunks[-1 - self.rank]])

    def shards(self, *arrays):
        return [cp.shard(self.put(x), group=self.group) for x in arrays]

    def expect(self, result, q, k, v, visible, dtype=BF16, **keywords):
        """A mismatch is only noted, so that the ranks stay in step and one run shows them all."""
        out, lse = map(self.backend.get, result)
        visible = np.broadcast_to(visible, (len(q), HEADS, q.shape[1], k.shape[1]))
        sequences = list(zip(*(x.astype(np.float64) for x in (q, k, v)), visible, strict=True))

        def solve(weights):
            rows = (oracle.attend(*x[:3], weights, causal=False, mask=x[3], **keywords) for x in sequences)
            return map(np.stack, zip(*rows, strict=True))

        (exact, exact_lse), (plain, _) = solve(None), solve(dtype)
        try:
            assert out.dtype == dtype
            oracle.assert_as_good_as_plain(out, exact, plain.astype(dtype))
            oracle.assert_lse_close(lse, exact_lse)
        except AssertionError:
            self.failures.append("".join(traceback.format_stack(limit=3)) + traceback.format_exc())


def causal_rule(q_len, k_len):
    return np.tri(q_len, k_len, k_len - q_len, dtype=bool)


def random_mask(world, q_len, k_len, causal, width, lead=(2, KV_HEADS), has_blocks=False):
    """A mask's arrays, and what it allows as [B, Hq, Sq, Sk]."""
    ranges = np.sort(world.rng.integers(-3, q_len + 4, (*lead, k_len, width), np.int32))
    if (causal, width) == (False, 2):
        ranges = ranges[..., ::-1].copy()
    blocks = world.rng.integers(0, 2, (*lead, -(-q_len // 128), -(-k_len // 128)), np.int32) if has_blocks else None
    visible = dense_mask(np.array(ranges, ndmin=4), causal, q_len, np.array(blocks, ndmin=4) if has_blocks else None)
    return ranges, blocks, visible.repeat(HEADS // visible.shape[1], 1)


def check_ring(world, arrays, visible, dtype=BF16, masking=None, **keywords):
    """`visible` says what `masking` allows. The oracle takes the other keywords itself."""
    q, k, v = arrays
    given = {name: world.put(x) for name, x in keywords.items()} | (masking or {})
    result = cp.ring_attention(*world.shards(*arrays), return_lse=True, group=world.group, **given)
    rows = world.own(q.shape[1])
    visible = np.broadcast_to(visible, (len(q), HEADS, q.shape[1], k.shape[1]))
    world.expect(result, q[:, rows], k, v, visible[:, :, rows], dtype, **keywords)


def layout(world):
    x = world.normal(3, 6 * world.size, 5)
    (part,) = world.shards(x)
    oracle.assert_same_bits(world.backend.get(part), x[:, world.own(x.shape[1])])
    oracle.assert_same_bits(world.backend.get(cp.unshard(part, group=world.group)), x)
    positions = torch.arange(4 * world.size, device=part.device)
    assert cp.unshard(cp.shard(positions, 0, group=world.group), -1, group=world.group).equal(positions)


def prefill(world):
    length = 80 * world.size
    arrays = world.qkv(length, length)
    check_ring(world, arrays, True)
    check_ring(world, arrays, causal_rule(length, length), masking={"causal": True})
    check_ring(
        world, arrays, causal_rule(length, length), masking={"causal": True}, sinks=world.normal(HEADS) + BF16.type(3)
    )


def masked_prefill(world):
    length = 80 * world.size
    arrays = world.qkv(length, length)
    for causal, width in itertools.product([False, True], [1, 2, 4]):
        lead = {1: (), 2: (2, KV_HEADS), 4: (1, HEADS)}[width]
        ranges, _, visible = random_mask(world, length, length, causal, width, lead)
        check_ring(
            world, arrays, visible, masking={"mask": ColumnMask(world.put(ranges) if causal else ranges, causal)}
        )
    length = 256 * world.size
    ranges, blocks, visible = random_mask(world, length, length, True, 2, (1, 1), has_blocks=True)
    check_ring(world, world.qkv(length, length, 1), visible, masking={"mask": ColumnMask(ranges, True, blocks)})


def rotated(world, attend=cp.rotated_attention):
    """Queries and masks differ from rank to rank. More queries than a shard has keys move the diagonal into others."""
    for q_len, k_len, causal, width in [(40, 56, False, 2), (90, 40, True, 1), (130, 128, True, 2)]:
        q, k, v = world.qkv(world.size * q_len, world.size * k_len)
        q = np.split(q, world.size, 1)[world.rank]
        k, v = (np.roll(x, -(world.rank + 1) * k_len, 1) for x in (k, v))
        masks = [
            random_mask(world, q_len, k.shape[1], causal, width, has_blocks=k_len == 128) for _ in range(world.size)
        ]
        ranges, blocks, visible = masks[world.rank]
        mask = ColumnMask(world.put(ranges), causal, world.put(blocks))
        result = attend(*map(world.put, (q, k[:, -k_len:], v[:, -k_len:])), mask, scale=0.2, group=world.group)
        world.expect(result, q, k, v, visible, scale=0.2)


def flashmask(world):
    def operator(q, k, v, mask, scale, group):
        arrays = q, k, v, mask.ranges, mask.block_mask, paddle.flashmask_get_unique_id()
        out, lse = paddle.flashmask_attention_v2(*arrays, scale, mask.causal, world.rank, world.size)
        return out, lse.swapaxes(1, 2)

    def function(q, k, v, mask, scale, group):
        keywords = {"causal": mask.causal, "block_mask": mask.block_mask, "softmax_scale": scale, "group": group}
        out, lse = paddle.flashmask_attention(q, k, v, mask.ranges, return_softmax_lse=True, **keywords)
        return out, lse.swapaxes(1, 2)

    rotated(world, operator if world.group is None else function)


def gradients(world):
    """Against one process, with a loss that all ranks compute from the whole result."""
    length = 80 * world.size
    arrays, weights = [*world.qkv(length, length), world.normal(HEADS)], world.put(world.normal(2, length, HEADS, DIM))

    def run(attend, **rules):
        q, k, v, sinks = inputs = [world.put(x).clone().requires_grad_() for x in arrays]
        out, lse = attend(q, k, v, sinks=sinks, return_lse=True, **rules)
        return [x.float() for x in torch.autograd.grad((out * weights).float().sum() + lse.sum(), inputs)]

    def across_ranks(*qkv, **keywords):
        return map(cp.unshard, cp.ring_attention(*map(cp.shard, qkv), **keywords))

    for rules in ({}, {"causal": True}, {"window": (50, 9)}, {"mask": ColumnMask.causal_documents([70, length - 70])}):
        for part, whole in zip(run(across_ranks, **rules), run(rtc_attn.attention, **rules), strict=True):
            total = ranks.Ranks(None).gather(part).sum(0)
            assert (total - whole).norm() <= 2**-7 * whole.norm(), rules


def flashmask_gradients(world):
    q, k, v = world.qkv(40, 40 * world.size)
    ranges, _, _ = random_mask(world, 40, 40 * world.size, False, 2)
    whole = [world.put(x).clone().requires_grad_() for x in (q, k, v)]
    own = [whole[0], *(x.chunk(world.size, 1)[world.rank] for x in whole[1:])]
    order = np.roll(np.arange(40 * world.size), -(world.rank + 1) * 40)
    out = paddle.flashmask_attention(*own, world.put(ranges[:, :, order].copy()), group=dist.group.WORLD)
    expected = torch.autograd.grad(rtc_attn.attention(*whole, mask=ColumnMask(ranges)).float().sum(), whole)
    for part, wanted in zip(torch.autograd.grad(out.float().sum(), whole), expected, strict=True):
        mean = ranks.Ranks(None).gather(part.float()).mean(0)  # all ranks have the same queries
        assert (mean - wanted).norm() <= 2**-7 * wanted.float().norm()


def autocast(world):
    q, k, v = world.shards(*world.qkv(8 * world.size, 8 * world.size))
    q = q.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        out = cp.ring_attention(q, k, v)
    assert (out.dtype, torch.autograd.grad(out.sum(), q)[0].dtype) == (torch.bfloat16, torch.float32)


def calls_with_no_gradient(world):
    q, k, v = world.qkv(8 * world.size, 8 * world.size)
    cache, (q, k, v) = paged(world, np.ones(k.shape[:2], bool), k, v), world.shards(q, k, v)
    q.requires_grad_()
    with pytest.raises(RuntimeError, match="ring_attention has no gradient with scales"):
        cp.ring_attention(q, k, v, k_scale=2.0).sum().backward()
    with pytest.raises(RuntimeError, match="sharded_paged_attention has no gradient"):
        cp.sharded_paged_attention(q[:, 0], *cache).sum().backward()
    with pytest.raises(RuntimeError, match="ring_attention has no second derivative"):
        torch.autograd.grad(cp.ring_attention(q, k, v).sum(), q, create_graph=True)[0].sum().backward()
    with pytest.raises(ValueError, match="dropout was given"):
        cp.ring_attention(q, k, v, dropout=0.1)


def paged(world, is_own, *arrays):
    """This rank's caches, table and lengths, for the tokens of arrays [B, S, ...] that `is_own` [B, S] picks."""
    pages = -(-is_own.shape[1] // PAGE)
    table = world.rng.permutation(len(is_own) * pages).astype(np.int32).reshape(-1, pages)
    caches = [np.full((table.size, PAGE, *x.shape[2:]), np.nan, x.dtype) for x in arrays]
    for cache, x in zip(caches, arrays, strict=True):
        for sequence, tokens in enumerate(is_own):
            page, offset = np.divmod(np.arange(tokens.sum()), PAGE)
            cache[table[sequence, page], offset] = x[sequence, tokens]
    return world.put((*caches, table, is_own.sum(1, np.int32)))


def spread_tokens(world, q_len):
    """Which tokens exist, and which of them are here: long, short and empty sequences, and one on a single rank."""
    exists = np.arange(70) >= 70 - np.array([70, 33, q_len, 0, 20])[:, None]
    owners = world.rng.integers(0, world.size, exists.shape)
    owners[-1] = world.size - 1
    return exists[:, None, None], exists & (owners == world.rank)


def decode(world):
    sinks = world.normal(HEADS, dtype=np.float32) + 2
    for q_len, keywords in [(1, {}), (1, {"sinks": sinks}), (3, {}), (3, {"sinks": sinks})]:
        (exists, is_own), (q, k, v) = spread_tokens(world, q_len), world.qkv(q_len, 70, 5)
        given = {name: world.put(x) for name, x in keywords.items()} | {"return_lse": True, "group": world.group}
        cache = paged(world, is_own, k, v)
        if q_len == 1:
            result = [x[:, None] for x in cp.sharded_paged_attention(world.put(q[:, 0]), *cache, **given)]
        else:
            result = cp.sharded_paged_attention(world.put(q), *cache, holds_new=world.put(is_own[:, -q_len:]), **given)
        world.expect(result, q, k, v, exists & causal_rule(q_len, 70), **keywords)
        bits = [None] * world.size
        dist.all_gather_object(bits, [world.backend.get(x).tobytes() for x in result], world.group)
        assert bits == bits[:1] * world.size


def huge_logits(world):
    """All keys have one logit, so a row gets the mean of the values that it sees, however many each rank holds."""
    (exists, is_own), (q, k, v) = spread_tokens(world, 1), world.qkv(1, 70, 5)
    bias = world.put(np.full(1, np.finfo(np.float32).min))
    out = cp.sharded_paged_attention(world.put(q), *paged(world, is_own, k, v), bias=bias, out_dtype="fp32")
    weights = exists[:, 0, 0] / np.maximum(exists[:, 0, 0].sum(1, keepdims=True), 1)
    mean = np.einsum("bk,bkhd->bhd", weights, v.astype(np.float64)).repeat(HEADS // KV_HEADS, 1)
    np.testing.assert_allclose(world.backend.get(out)[:, 0], mean, atol=1e-5)

    length = 80 * world.size
    q, k, v = world.qkv(length, length)
    q[...] = k[...] = 1
    out = cp.ring_attention(*world.shards(q, k, v), causal=True, scale=1e16, out_dtype="fp32")
    means = (v.astype(np.float64).cumsum(1) / np.arange(1, length + 1)[:, None, None]).repeat(HEADS // KV_HEADS, 2)
    np.testing.assert_allclose(world.backend.get(out), means[:, world.own(length)], atol=1e-5)


def decode_keywords(world):
    (exists, is_own), (q, k, v) = spread_tokens(world, 3), world.qkv(3, 70, 5)
    tree, visible = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool), exists & causal_rule(3, 70)
    in_tree, holds_new = exists & np.hstack([np.ones((3, 67), bool), tree]), is_own[:, -3:].tolist()

    def attend(q, **keywords):
        return cp.sharded_paged_attention(world.put(q), *paged(world, is_own, k, v), return_lse=True, **keywords)

    world.expect(attend(q, causal=False, softcap=2.0, out_dtype="fp16"), q, k, v, exists, FP16, softcap=2.0)
    world.expect(attend(q, tree_mask=tree.tolist(), holds_new=holds_new), q, k, v, in_tree)

    latent, wide_q, out = world.normal(5, 70, 1, 48), world.normal(5, 3, HEADS, 48), world.put(q[..., :32].copy())
    pair, cache = world.put((wide_q[..., :32], wide_q[..., 32:])), paged(world, is_own, latent)
    result = cp.sharded_mla_attention(pair, *cache, scale=0.1, v_dim=32, holds_new=holds_new, out=out, return_lse=True)
    assert result[0] is out
    world.expect(result, wide_q, latent, latent[..., :32], visible, scale=0.1)

    holds_all = world.rank == 1
    is_own[:, -3:] = exists[:, 0, 0, -3:] & holds_all
    world.expect(attend(q, holds_new=np.bool_(holds_all)), q, k, v, visible)
    world.expect(attend(q, tree_mask=tree.tolist(), holds_new=holds_all), q, k, v, in_tree)
    packed = attend(q.reshape(15, HEADS, DIM), cu_seqlens_q=range(0, 16, 3), holds_new=holds_all)
    world.expect([x.unflatten(0, (5, 3)) for x in packed], q, k, v, visible)


def prefill_keywords(world):
    length = 12 * world.size
    arrays, i, j = world.qkv(length, length, dtype=FP16, v_dim=24), np.arange(length)[:, None], np.arange(length)
    check_ring(world, arrays, j <= i, FP16, {"causal": True}, scale=0.3, softcap=2.0, sinks=[1, 2, 3, 4])
    check_ring(world, arrays, (i - 7 <= j) & (j <= i), FP16, {"causal": True, "window": (7, None)})
    check_ring(world, arrays, (j <= i + 2) & (i // 10 == j // 10), FP16, {"window": (-1, 2), "chunk": 10})
    ranges, _, visible = random_mask(world, length, length, False, 2)
    check_ring(world, arrays, visible & (j <= i), FP16, {"causal": True, "mask": ColumnMask(ranges)})
    ranges, _, visible = random_mask(world, length // 3, length, False, 4)
    check_ring(world, world.qkv(length // 3, length), visible, masking={"mask": ColumnMask(ranges)})
    check_ring(world, world.qkv(length, 0), True, sinks=[1, 2, 3, 4])

    q, k, v = world.shards(*arrays)
    whole = rtc_attn.attention(*map(world.put, arrays), causal=True, out_dtype="fp32")
    close = cp.unshard(cp.ring_attention(q, k, v, causal=True, out_dtype=torch.float32))
    torch.testing.assert_close(close, whole, rtol=0, atol=2e-6)
    k, out = k.transpose(1, 2).contiguous().transpose(1, 2), torch.empty_like(close[:, : q.shape[1]])
    assert cp.ring_attention(q, k, v, causal=True, out=out) is out
    assert out.equal(cp.shard(close))


def scales_travel_with_their_shards(world):
    length = 12 * world.size
    q, k, v = world.qkv(length, length, dtype=E4M3)
    q_scale, k_scale = (world.rng.uniform(0.5, 2, (*x.shape[:3], 1)).astype(np.float32) for x in (q, k))
    v_scale = np.ones(length)
    for rank, tokens in enumerate(np.arange(length).reshape(2 * world.size, -1)):
        v_scale[tokens] = 1 + min(rank, 2 * world.size - 1 - rank)
    scales = dict(zip(("q_scale", "k_scale"), world.shards(q_scale, k_scale), strict=True), v_scale=1 + world.rank)
    result = cp.ring_attention(*world.shards(q, k, v), causal=True, return_lse=True, **scales)
    q, k, v = (x.astype(np.float64) * s for x, s in ((q, q_scale), (k, k_scale), (v, v_scale[:, None, None])))
    world.expect(result, q[:, world.own(length)], k, v, causal_rule(length, length)[world.own(length)])


def causal_work_is_even_and_overlaps_transfers(world):
    events, shards = [], world.shards(*world.qkv(16 * world.size, 16 * world.size))
    start_transfers = dist.batch_isend_irecv

    def transfer(operations):
        assert all(operation.tensor.dtype == torch.uint8 for operation in operations)
        events.append("start")
        return [mock.Mock(wait=lambda x=x: (events.append("wait"), x.wait())) for x in start_transfers(operations)]

    def attention(q, k, **keywords):
        events.extend([q.shape[1] * k.shape[1]] if q.numel() else [])
        return rtc_attn.attention(q, k, **keywords)

    with mock.patch.object(dist, "batch_isend_irecv", transfer), mock.patch.object(ring, "attention", attention):
        cp.ring_attention(*shards, causal=True)
    waits = ["wait"] * 4
    assert events == ["start", 256, *waits, *["start", 128, *waits] * (world.size - 2), 128]


def as_with_nccl():
    """A mock: gloo still carries the tensors, and NCCL itself is not run."""
    return mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl")


def nccl_gets_sms_while_it_transfers(world):
    shards = world.shards(*world.qkv(8 * world.size, 8 * world.size))
    mask = ColumnMask(np.zeros((8 * world.size, 1), np.int32))

    def margins(call, *arguments, **keywords):
        with mock.patch.object(ring, "attention", wraps=rtc_attn.attention) as attention:
            call(*shards, *arguments, **keywords)
        return [step.kwargs["sm_margin"] for step in attention.call_args_list if step.kwargs["q"].numel()]

    assert margins(cp.ring_attention) == [0] * world.size
    with as_with_nccl():
        assert margins(cp.ring_attention, causal=True) == [8] * (world.size - 1) + [0]
        assert margins(cp.rotated_attention, mask) == [8] * (world.size - 1) + [0]
        for own in (0, 20):
            assert margins(cp.ring_attention, sm_margin=own) == [own] * world.size


def nccl_runs_on_the_device_of_the_tensors(world):
    """Each call into it has the device of its own bytes selected, and the caller's is back for all else."""
    selected, calls, shards = [], [], world.shards(*world.qkv(8 * world.size, 8 * world.size))
    cache = paged(world, np.ones((2, 8), bool), *world.qkv(8, 8)[1:])
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    start_transfers, all_gather = dist.batch_isend_irecv, getattr(dist, gather)

    @contextlib.contextmanager
    def device_of(tensor):
        selected.append(tensor)
        yield
        selected.pop()

    def on(tensor, name, call, *arguments):
        assert len(selected) == 1 and selected[0] is tensor
        calls.append(name)
        return call(*arguments)

    def transfer(operations):
        first = operations[0].tensor
        transfers = on(first, "start", start_transfers, operations)
        return [mock.Mock(wait=lambda x=x: on(first, "wait", x.wait)) for x in transfers]

    def attention(**keywords):
        assert not selected
        return rtc_attn.attention(**keywords)

    with (
        as_with_nccl(),
        mock.patch.dict(os.environ, RTC_ATTN_CHECK="1"),  # a note that went to a GPU would fail here, for lack of one
        mock.patch.object(torch.cuda, "device_of", device_of),
        mock.patch.object(dist, "batch_isend_irecv", transfer),
        mock.patch.object(dist, gather, lambda *given: on(given[1], "gather", all_gather, *given)),
        mock.patch.object(ring, "attention", attention),
    ):
        cp.unshard(cp.ring_attention(*shards))
        cp.sharded_paged_attention(shards[0], *cache, causal=False)
        one_bad_rank_stops_all(world)
    assert calls == ["start", *["wait"] * 4] * (world.size - 1) + ["gather"] * 4


def nccl_ranks_compare_what_changes(world):
    q, k, v = world.shards(*world.qkv(8 * world.size, 8 * world.size))
    cache, is_odd = paged(world, np.ones((2, 8), bool), *world.qkv(8, 8)[1:]), world.rank == 1
    own_notes, store = notes.notes_of(dist.group.WORLD), dist.group.WORLD.get_group_store()
    with as_with_nccl(), mock.patch.object(own_notes, "_store", wraps=store) as spy:
        for call in (  # as many bytes on all ranks, so NCCL would not even hang
            lambda: cp.ring_attention(*(x.half() if is_odd else x for x in (q, k, v))),
            lambda: cp.ring_attention(*(x.reshape(1, 16, -1, DIM) if is_odd else x for x in (q, k, v))),
            lambda: cp.ring_attention(q, k, v, causal=is_odd),
            lambda: cp.unshard(q.transpose(0, 1) if is_odd else q),
            lambda: cp.sharded_paged_attention(q.reshape(2, 4, -1, DIM) if is_odd else q, *cache, causal=False),
        ):
            with pytest.raises(ValueError, match="they need the same"):
                call()

        cp.ring_attention(q, k, v)
        assert spy.delete_key.call_count >= spy.set.call_count
        spy.reset_mock()
        cp.ring_attention(q, k, v)
        assert not spy.mock_calls

        # One rank alone changes. The others go on to their transfer, to which it never comes.
        spy.multi_get.side_effect = lambda keys: store.wait(keys, timedelta(seconds=0.2))
        with (
            mock.patch.object(dist, "batch_isend_irecv", side_effect=RuntimeError("NCCL timed out")),
            pytest.raises(RuntimeError, match="rank 1 has .* has not heard" if is_odd else "NCCL timed out"),
        ):
            cp.ring_attention(q, k, v, causal=is_odd)


def both_ways_of_sending(world):
    """To PyTorch "cpu:0" is another device than "cpu", so staging copies as it does from a GPU."""
    as_on_a_gpu = mock.patch.object(ranks, "HOST", torch.device("cpu", 0))
    for way, copies in ((as_on_a_gpu, True), (as_with_nccl(), False)):
        with way:
            x = torch.ones(4)
            assert (ranks.Ranks(None)._for_sending(x).data_ptr() != x.data_ptr()) == copies
            layout(world)
            scales_travel_with_their_shards(world)


def subgroups(world):
    """Two rings at once, whose ranks are not the world's. With two processes, each is alone in its ring."""
    groups = [dist.new_group(list(range(first, world.size, 2)), timedelta(seconds=60)) for first in range(2)]
    part = World(world.backend, groups[world.rank % 2])
    part.rng, part.failures = np.random.default_rng(world.rank % 2), world.failures
    cp.check_ranks(world.rank // 2, world.size // 2, part.group)
    for check in (layout, prefill, flashmask, decode):
        check(part)
    with pytest.raises(TypeError, match="group that this process belongs to"):
        cp.shard(torch.ones(1, 8), group=groups[1 - world.rank % 2])


def bad_input(world):
    length = 8 * world.size
    q, k, v = world.shards(*world.qkv(length, length))
    cache = paged(world, np.ones((2, 8), bool), *world.qkv(8, 8)[1:])
    ranges, blocks = np.zeros((length, 1), np.int32), np.ones((1, 1), bool)

    def prefill(q=q, k=k, v=v, **keywords):
        return lambda: cp.ring_attention(q, k, v, **keywords)

    def decode(**keywords):
        return lambda: cp.sharded_paged_attention(q, *cache, **keywords)

    for message, call in {
        "x has 3 tokens along axis 1": lambda: cp.shard(q[:, :3]),
        "x has 3 tokens on this rank": lambda: cp.unshard(q[:, :3]),
        "q is a ndarray": prefill(q=np.ones(3)),
        r"k has the shape \[8, 2, 64\]": prefill(k=k[0]),
        "k has the dtype fp16": prefill(k=k.half(), v=v.half()),
        "q has 7 tokens on this rank": prefill(q=q[:, :7]),
        "q has 4 tokens and k has 8": prefill(q=q[:, :4], causal=True),
        "alibi_slopes was given": prefill(alibi_slopes=[1.0] * HEADS),
        "variant was given; it is not": prefill(variant=Variant(score="2 * score")),
        "keyword argument 'casual'": prefill(casual=True),
        "window is 3": prefill(window=3),
        "out has the shape": prefill(out=k),
        "out_dtype is 'int8'": prefill(out_dtype="int8"),
        "k_scale has the shape": prefill(k_scale=[1.0] * 3),
        "mask is a Tensor": prefill(mask=torch.ones(length, length, dtype=torch.bool)),
        "mask was given with window": prefill(mask=ColumnMask(ranges), window=(1, 1)),
        f"mask.ranges has 8 keys; it needs the {length}": prefill(mask=ColumnMask(ranges[:8])),
        "mask.ranges has 3 heads": prefill(mask=ColumnMask(np.tile(ranges, (1, 3, 1, 1)))),
        "cut every 4 tokens; it needs a multiple of 128": prefill(mask=ColumnMask(ranges, block_mask=blocks)),
        "cut every 8 tokens": lambda: cp.rotated_attention(q, k, v, ColumnMask(ranges, block_mask=blocks)),
        "holds_new is None": decode(),
        r"holds_new has the shape \[2\]": decode(holds_new=[True, False]),
        "holds_new has the dtype": decode(holds_new=[1] * 8),
        "sinks has the shape": decode(causal=False, sinks=[1.0]),
        "variant was given": decode(variant=Variant(score="2 * score")),
        "window was given": decode(window=(3, 0)),
        "nranks is 9": lambda: cp.check_ranks(world.rank, 9),
    }.items():
        with mock.patch.object(dist, "batch_isend_irecv", None), pytest.raises((TypeError, ValueError), match=message):
            call()


def one_bad_rank_stops_all(world):
    q, k, v = world.shards(*world.qkv(8 * world.size, 8 * world.size))
    is_bad = world.rank == 1
    with pytest.raises(ValueError if is_bad else RuntimeError, match="softcap is -1" if is_bad else "rank 1 refused"):
        cp.ring_attention(q, k, v, softcap=-1 if is_bad else 1)
    with pytest.raises(ValueError, match=r"rank 1 has .*k = bfloat16 \[2, 6, 2, 64\]"):
        cp.ring_attention(q, *(x[:, :6] if is_bad else x for x in (k, v)))
    with pytest.raises(RuntimeError if world.rank == 0 else ValueError, match="rank is 0"):
        cp.check_ranks(0, world.size)
        cp.rotated_attention(q, k, v, ColumnMask(np.zeros((8 * world.size, 1), np.int32)))
    rows, rank = torch.zeros((2, 1, 8 * world.size, 2), dtype=torch.int32), world.size if is_bad else world.rank
    with pytest.raises(ValueError if is_bad else RuntimeError, match=f"rank is {world.size}"):
        paddle.flashmask_attention_v2(q, k, v, rows, rank=rank, nranks=world.size)
    layout(world)


ON_ANY_DEVICE = [layout, prefill, decode, huge_logits, masked_prefill, rotated, flashmask, gradients]  # few kernels
ON_THE_CPU = [
    *(prefill_keywords, decode_keywords, scales_travel_with_their_shards, causal_work_is_even_and_overlaps_transfers),
    *(
        flashmask_gradients,
        autocast,
        calls_with_no_gradient,
        both_ways_of_sending,
        subgroups,
        bad_input,
        one_bad_rank_stops_all,
    ),
    *(nccl_gets_sms_while_it_transfers, nccl_runs_on_the_device_of_the_tensors, nccl_ranks_compare_what_changes),
]


def main(store, device, seconds, rank, size):
    timeout = timedelta(seconds=int(seconds))
    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=int(size), timeout=timeout)
    world = World(Torch(device))
    try:
        for check in ON_ANY_DEVICE + (ON_THE_CPU if device == "cpu" else []):
            print(check.__name__, flush=True)
            check(world)
    finally:
        print(*world.failures, sep="\n", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    return bool(world.failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
