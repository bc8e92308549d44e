"""The real model that the tests download."""

import pytest

from tests.support.backends import missing


def smollm2():
    """Its name, once the Hugging Face hub has answered."""
    hub, name = pytest.importorskip("huggingface_hub"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=10)  # fails at once, with no retries
    except Exception as error:
        missing(f"the Hugging Face hub cannot be reached ({type(error).__name__})")
    return name
