"""The vLLM back end. tests/support/vllm holds the checks, which need a process of their own."""

import pytest

from tests.support.backends import make_backend
from tests.support.vllm import needs_vllm, run_checks


def test_real_engines_match_transformers(tmp_path):
    needs_vllm()
    from huggingface_hub import snapshot_download

    texts = ["*.json", "*.txt"]
    run_checks(
        "engines.py",
        tmp_path,
        PRETRAINED_MODEL=snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=[*texts, "model.*"]),
        SPEECH_PROCESSOR=snapshot_download("openai/whisper-tiny", allow_patterns=texts),
    )


def test_single_layers_on_the_cpu(tmp_path):
    run_checks("layers.py", tmp_path)


@pytest.mark.gpu
def test_single_layers_on_a_gpu(tmp_path):
    make_backend("torch")  # skips if there is no GPU
    run_checks("layers.py", tmp_path, on_gpu=True)
