import contextlib
from types import SimpleNamespace

import pytest

from rtc_attn import attention


@pytest.fixture
def told(monkeypatch):
    """In place of the other processes, a rank that holds the same shard. This lists what it is told."""
    torch, told = pytest.importorskip("torch"), []

    def rotated_attention(q, k, v, mask, *, scale, group):
        told.append(group)
        return attention(q, torch.cat([k, k], 1), torch.cat([v, v], 1), mask=mask, scale=scale, return_lse=True)

    @contextlib.contextmanager
    def sharing_errors():
        try:
            yield
        except Exception as error:
            told.append(error)
            raise

    module = "rtc_attn.integrations.distributed"
    monkeypatch.setattr(f"{module}.rotated_attention", rotated_attention)
    monkeypatch.setattr(f"{module}.check_ranks", lambda *given: told.append(given))
    monkeypatch.setattr(f"{module}.ranks.Ranks", lambda group: SimpleNamespace(sharing_errors=sharing_errors))
    return told
