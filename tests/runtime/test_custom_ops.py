"""The public calls inside torch.compile(fullgraph=True), against the same calls outside it."""

import functools

import pytest

import rtc_attn
from rtc_attn import ColumnMask
from rtc_attn.compat.paddle import flash_attention
from rtc_attn.experimental import Variant
from rtc_attn.runtime.operation import OPERATIONS
from tests.support.backends import make_backend, missing
from tests.support.commands import run_python
from tests.support.internals import boundaries_of

try:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError:
    torch = None

HEADS, KV_HEADS, DIM, BLOCK, PAGES = 8, 2, 64, 16, 23


@pytest.fixture(autouse=True)
def _fresh_compiler():
    if torch is None:
        missing("PyTorch is not installed")
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda":
        make_backend("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


def normal(place, *shape):
    return torch.randn(shape, device=place).bfloat16()


def pages(place, batch):
    """A block table, and lengths that it has room for."""
    table = torch.randperm(PAGES, device=place)[: 3 * batch].view(batch, 3).int()
    return table, torch.randint(1, 3 * BLOCK, (batch,), device=place, dtype=torch.int32)


def decode(place, batch):
    def step(q, k, v, cos, sin, caches, table, lens):
        slots = rtc_attn.cache_slots(table, lens, block_size=BLOCK, num_tokens=len(q))
        k = rtc_attn.apply_rope(k, cos, sin, lens - 1)
        rtc_attn.append_kv(k, v, *caches, slots)
        plan = rtc_attn.plan_decode(lens, num_q_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=DIM, kv_dtype=q.dtype)
        return rtc_attn.paged_attention(q, *caches, table, lens, plan=plan, window=(20, None), k_scale=0.5)

    tokens = [normal(place, batch, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    angles = [normal(place, 3 * BLOCK, DIM // 2) for _ in "cs"]
    caches = [normal(place, PAGES, BLOCK, KV_HEADS, DIM) for _ in "kv"]
    return step, (*tokens, *angles, caches, *pages(place, batch))


def forks(place, batch):
    def step(q, cache, table, lens, keys):
        attend = functools.partial(rtc_attn.paged_attention, q, cache, cache, table, lens)
        return attend(shared_prefix=keys), attend(shared_prefix=BLOCK + len(q))

    table, lens = pages(place, batch)
    table[:, 0], keys = 0, torch.tensor(BLOCK, device=place)
    cache = normal(place, PAGES, BLOCK, KV_HEADS, DIM)
    return step, (normal(place, batch, HEADS, DIM), cache, table, lens.clamp(min=2 * BLOCK), keys)


def prefill(place, batch):
    def step(q, k, v, out):
        first = rtc_attn.attention(q, k, v, causal=True, return_lse=True, max_seqlen_k=k.shape[1])
        _, lse = rtc_attn.attention(q, v, k, scale=0.2, out=out, return_lse=True)
        return rtc_attn.merge_states([first[0], out], [first[1], lse])

    length = {4: 17, 5: 70, 7: 6}[batch]
    return step, tuple(normal(place, batch, length, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))


def eight_bits(place, batch):
    def step(k, caches, scales, slots):
        named = {"k_scale": scales[0], "v_scale": scales[1]}
        rtc_attn.append_kv(k, -k, *caches, slots, dynamic_scales=True, **named)
        rtc_attn.copy_kv(*caches, slots, slots + 100, **named)
        values, scale = rtc_attn.quantize(k, torch.int8, axis=(0, 2))
        again, _ = rtc_attn.quantize(k, "int8", scale=scale)
        gathered = rtc_attn.gather_kv(*caches, slots + 100, out_dtype=torch.float32, **named)
        return gathered, again, rtc_attn.dequantize(values, scale)

    caches = [torch.zeros(PAGES, BLOCK, KV_HEADS, DIM, dtype=torch.int8, device=place) for _ in "kv"]
    scales = [torch.ones(PAGES, BLOCK, KV_HEADS, 1, device=place) for _ in "kv"]
    return step, (normal(place, batch, KV_HEADS, DIM), caches, scales, torch.arange(batch, device=place))


def block(place, batch):
    def step(qkv, k_cache, v_cache, table, lens):
        return rtc_attn.block_attention(qkv, k_cache, v_cache, table, lens)

    caches = [normal(place, PAGES, BLOCK, KV_HEADS, DIM) for _ in "kv"]
    return step, (normal(place, batch, (HEADS + 2 * KV_HEADS) * DIM), *caches, *pages(place, batch))


def latent(place, batch):
    def step(x, weights, cos, sin, kv, cache, table, lens):
        slots = rtc_attn.cache_slots(table, lens, block_size=BLOCK)
        rtc_attn.append_mla_kv(kv, cache, slots - slots % BLOCK)
        q, q_scale, _, _ = rtc_attn.mla_prolog(x, *weights, cos, sin, cache, slots)
        dense = rtc_attn.mla_attention(q, cache, table, lens, scale=0.01, q_scale=q_scale)
        return dense, rtc_attn.sparse_mla_attention(q, cache, table, scale=0.01)

    shapes = (128, 256), (128, 576), (256, HEADS * 192), (HEADS, 128, 512), (256,), (512,)
    weights = [normal(place, *shape) / 8 for shape in shapes]
    x, cos, sin, kv = (normal(place, batch, width) for width in (128, 64, 64, 576))
    cache = normal(place, PAGES, BLOCK, 512), normal(place, PAGES, BLOCK, 64)
    return step, (x, weights, cos, sin, kv, cache, *pages(place, batch))


def sparse(place, batch):
    def step(q, cache, weights, table, lens):
        indices = rtc_attn.select_keys(q, cache[:, :, 0], weights, table, lens, topk=10)
        return indices, rtc_attn.sparse_attention(q, cache, cache, table, lens, indices, return_lse=True)

    q, cache = normal(place, batch, HEADS, DIM), normal(place, PAGES, BLOCK, KV_HEADS, DIM)
    return step, (q, cache, normal(place, batch, HEADS).float(), *pages(place, batch))


def masked(place, batch):
    def step(q, k, outer, ranges):
        attend = functools.partial(rtc_attn.attention, q, k, k)
        return attend(mask=outer), attend(mask=ColumnMask(ranges, causal=True), sinks=[0.5] * HEADS)

    length = 10 * batch
    q, k = (normal(place, batch, length, heads, DIM) for heads in (HEADS, KV_HEADS))
    ranges = torch.randint(length, (length, 1), device=place)
    return step, (q, k, ColumnMask.causal_documents([batch, length - batch]), ranges)


STEPS = [decode, forks, prefill, eight_bits, block, latent, sparse, masked]


def assert_same(compiled, step, arguments):
    """Both the results and what is left in the arguments."""
    copies = tree_map_only(torch.Tensor, torch.clone, arguments)
    ours, expected = ((compiled(*arguments), arguments), (step(*copies), copies))
    for got, wanted in zip(tree_leaves(ours), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("make", STEPS)
def test_one_graph_serves_all_sizes(place, make):
    step, arguments = make(place, 5)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="inductor" if place == "cuda" else "aot_eager")
    assert_same(compiled, step, arguments)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (4, 7):
            assert_same(compiled, step, make(place, batch)[1])


@pytest.mark.parametrize(("mla", "kv_heads", "head_dim"), [(False, 8, 128), (True, 1, 576)])
def test_one_graph_plans_for_batches_that_are_partitioned_in_different_ways(place, mla, kv_heads, head_dim):
    def step(lens):
        sizes = {"num_q_heads": 32, "num_kv_heads": kv_heads, "head_dim": head_dim}
        return boundaries_of(rtc_attn.plan_decode(lens, **sizes, kv_dtype=torch.bfloat16, mla=mla))

    def lengths(batch):
        return [torch.randint(1, 5000, (batch,), device=place, dtype=torch.int32)]

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled, step, lengths(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (2, 16, 33, 128, 132, 500):
            assert_same(compiled, step, lengths(batch))


@pytest.mark.parametrize(
    "imports", ["import torch; from rtc_attn import quantize", "from rtc_attn import quantize; import torch"]
)
def test_tracing_does_not_walk_the_imported_modules(imports):
    """Any import during that walk would end it with "dictionary changed size during iteration"."""
    program = f"""{imports}
with torch.no_grad():
    traced = torch._dynamo.explain(lambda x: quantize(x)[1])(torch.ones(4, requires_grad=True))
walked = [guard.name for guard in traced.out_guards if ".modules" in guard.name]
print(traced.graph_count, traced.graph_break_count, walked)"""
    assert run_python("-c", program) == "1 0 []\n"


@pytest.mark.parametrize("inside", ["import rtc_attn", "from rtc_attn import quantize; import rtc_attn", "pass"])
def test_the_first_use_may_be_inside_a_trace(inside):
    """Each op is defined when a trace first meets it, also after another has been."""
    program = f"""import torch
{"import rtc_attn" if inside == "pass" else ""}
def step(x):
    {inside}
    return rtc_attn.dequantize(*rtc_attn.quantize(x, "int8"))
def later(x):
    import rtc_attn
    return rtc_attn.merge_states(x, x[..., 0])[0]
print([torch.compile(f, fullgraph=True, backend="aot_eager")(torch.ones(2, 8)).sum().item() for f in (step, later)])"""
    assert run_python("-c", program) == "[16.0, 8.0]\n"


@pytest.mark.parametrize("make", STEPS)
def test_opcheck(make):
    """It finds an argument that an op writes without saying so, and a fake result that differs from the real one."""
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "rtc_attn":
                calls.append((target, tree_map_only(torch.Tensor, torch.clone, args)))
            return super().call_function(target, args, kwargs)

    step, arguments = make("cpu", 4)
    torch.compile(step, fullgraph=True, backend=lambda graph, _: Recorder(graph).run)(*arguments)
    assert calls
    for op, args in calls:
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


def test_caches_that_are_views_of_one_tensor(place):
    def step(k, v, layer, slots):
        rtc_attn.append_kv(k, v, layer[0], layer[1], slots)

    layers, (k, v) = normal(place, 3, 2, PAGES, BLOCK, KV_HEADS, DIM), normal(place, 2, 5, KV_HEADS, DIM)
    expected, slots = layers.clone(), torch.arange(5, device=place)
    step(k, v, expected[1], slots)
    compiled = torch.compile(step, dynamic=True, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    if torch.__version__ < "2.13":
        with pytest.raises(RuntimeError, match="k_cache is written, and is a view that starts at an offset"):
            compiled(k, v, layers[1], slots)
    else:
        compiled(k, v, layers[1], slots)
        assert torch.equal(layers, expected)


def test_every_public_call_has_an_op():
    calls = {name for name in rtc_attn.__all__ if name.islower() and callable(getattr(rtc_attn, name))}
    assert {name for name in OPERATIONS if not name.startswith("flash_attn")} == {*calls, "get_scheduler_metadata"}


def test_mistakes_keep_their_messages():
    q = normal("cpu", 1, 4, 2, DIM)
    compiled = torch.compile(lambda q, k: rtc_attn.attention(q, k, k), backend="aot_eager")
    with pytest.raises(Exception, match="k has a head size of 32"):
        compiled(q, q[..., :32])


def test_a_call_that_has_no_op_runs_between_graphs():
    def step(q):
        return flash_attention(q + 1, q, q, causal=True)[0] * 2

    assert_same(torch.compile(step, backend="aot_eager"), step, (normal("cpu", 1, 4, 2, DIM),))


@pytest.mark.gpu
def test_a_variant():
    make_backend("torch")

    def step(q, k, variant):
        return rtc_attn.attention(q, k, k, variant=variant)

    compiled = torch.compile(step, fullgraph=True)
    q, k = (normal("cuda", 2, 1, HEADS, DIM), normal("cuda", 2, 50, KV_HEADS, DIM))
    for gain in (2.0, 3.0):
        variant = Variant(score="gain * score + shift[k_pos]", gain=gain, shift=torch.randn(50, device="cuda"))
        assert_same(compiled, step, (q, k, variant))


@pytest.mark.gpu
def test_cuda_graphs_replay_with_other_lengths():
    make_backend("torch")
    step, (*_, caches, _, _) = decode("cuda", 4)
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    counts = torch._dynamo.utils.counters["inductor"]
    compiled, skips = torch.compile(step, fullgraph=True, mode="reduce-overhead"), counts["cudagraph_skips"]
    for _ in range(4):
        *tokens, _, table, lens = decode("cuda", 4)[1]
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled, step, (*tokens, caches, table, lens))
    assert counts["cudagraph_skips"] == skips
