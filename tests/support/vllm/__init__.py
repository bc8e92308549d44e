"""Runs checks in a process of its own, since vLLM reads its settings and patches PyTorch when it is imported."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT
from tests.support.backends import missing

# No usage statistics, no downloads, and sockets on loopback alone. Without VLLM_HOST_IP, vLLM finds its own address by
# pointing a socket at a public one.
QUIET = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "NCCL_IB_DISABLE", "PYTHONUNBUFFERED"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"), "0"),
    "NCCL_RAS_ENABLE": "0",
}
ON_THE_CPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def needs_vllm():
    if importlib.util.find_spec("vllm") is None:
        missing("vLLM is not installed")


def run_checks(file, folder, on_gpu=False, **variables):
    """Runs pytest on a file of this package. On the CPU, an entry point in `folder` names cpu_platform.py to vLLM."""
    needs_vllm()
    if not on_gpu:
        package = folder / "cpu_platform-0.dist-info"
        package.mkdir(exist_ok=True)
        (package / "METADATA").write_text("Name: cpu_platform\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ncpu = {__name__}.cpu_platform:path\n")
    paths = os.pathsep.join(filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": str(folder), "VLLM_CONFIG_ROOT": str(folder)}
    env = os.environ | QUIET | ({} if on_gpu else ON_THE_CPU) | own | variables
    command = [sys.executable, "-m", "pytest", "--tb=short", "--show-capture=no", Path(__file__).with_name(file)]
    result = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
