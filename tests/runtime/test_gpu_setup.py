"""The driver calls and the switches, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rtc_attn.core.targets import Vendor
from rtc_attn.runtime import driver
from rtc_attn.runtime.gpu import current_gpu
from tests.support.backends import make_backend
from tests.support.commands import run_python

pytestmark = pytest.mark.gpu

# Each kernel reads what the one before it wrote, in a stream and then in a graph.
STEPS = """
import hashlib, cupy, numpy as np, rtc_attn
from rtc_attn.runtime.gpu import current_gpu
rng = np.random.default_rng(0)
q, k = (cupy.asarray(rng.normal(size=(1, tokens, 8, 128)).astype(np.float16)) for tokens in (256, 4096))
def steps():
    prompt = rtc_attn.attention(q, k, k, causal=True)
    return prompt, rtc_attn.attention(prompt[:, -1:], k, k, num_splits=4)
cupy.cuda.Device().synchronize()
with cupy.cuda.Stream(non_blocking=True) as stream:
    eager = steps()
    stream.begin_capture()
    replayed = steps()
    graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
print(current_gpu().uses_pdl, hashlib.sha256(b"".join(x.get().tobytes() for x in (*eager, *replayed))).hexdigest())
"""


def test_without_pdl_the_same_cache_gives_the_same_bits():
    if not make_backend("cupy").gpu.uses_pdl:
        pytest.skip("this GPU launches without PDL anyway")
    with_pdl = run_python("-c", STEPS).split()
    without = run_python("-c", STEPS, RTC_ATTN_NO_PDL=1, RTC_ATTN_NO_COMPILE=1).split()
    assert (with_pdl[0], without) == ("True", ["False", with_pdl[1]])


def test_a_new_thread_can_ask_about_any_stream():
    make_backend("cupy")
    import cupy

    gpu, stream = current_gpu(), cupy.cuda.Stream(non_blocking=True)
    for handle in (stream.ptr, cupy.cuda.Stream.ptds.ptr):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(gpu.capture_id, handle).result() is None


def test_the_drivers_release_is_the_one_that_cupy_reports():
    if make_backend("cupy").gpu.chip.target.vendor is Vendor.amd:
        pytest.skip("needs an NVIDIA GPU")
    import cupy

    major, minor = driver.cuda_release()
    assert major * 1000 + minor * 10 == cupy.cuda.runtime.driverGetVersion()
