import pytest

from tests.support.backends import needs_module


@pytest.fixture
def inference():
    """For transformers, with a fresh seed and a fresh compiler."""
    torch, _ = needs_module("torch"), needs_module("transformers")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
