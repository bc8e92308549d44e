"""Context parallelism in real processes, over gloo on loopback. `distributed_worker.py` holds the checks."""

import os
import subprocess
import sys
import time

import pytest

from tests.support import ROOT
from tests.support.backends import make_backend
from tests.support.commands import run_python


def run_ranks(size, device, folder, seconds):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    command = [sys.executable, "-m", "tests.support.distributed_worker", (folder / "store").as_uri(), device]
    logs, ranks, deadline = [folder / f"{rank}.log" for rank in range(size)], [], time.monotonic() + seconds
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                arguments = [*command, str(seconds), str(rank), str(size)]
                ranks.append(subprocess.Popen(arguments, cwd=ROOT, env=env, stdout=file, stderr=subprocess.STDOUT))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    if codes != [0] * size:
        reports = (f"rank {rank}, exit status {codes[rank]}:\n{log.read_text()}" for rank, log in enumerate(logs))
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match_one_process(size, tmp_path):
    pytest.importorskip("torch")
    run_ranks(size, "cpu", tmp_path, 180)


@pytest.mark.gpu
def test_two_ranks_share_a_gpu(tmp_path):
    make_backend("torch")
    run_ranks(2, "cuda", tmp_path, 400)


def test_a_call_needs_a_process_group():
    pytest.importorskip("torch")
    from rtc_attn.integrations.distributed import check_ranks

    with pytest.raises(RuntimeError, match="init_process_group"):
        check_ranks(0, 2)


def test_the_package_does_not_import_torch():
    code = "import sys, rtc_attn.compat, rtc_attn.integrations; sys.exit('torch' in sys.modules)"
    run_python("-c", code)
