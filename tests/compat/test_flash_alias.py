"""`alias_flash_attn`, as seen by code that imports FlashAttention or looks for it."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest

from rtc_attn.compat import alias_flash_attn, flash_attn, flash_attn_2

pytestmark = pytest.mark.usefixtures("undone_aliases")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Another flash_attn, which has not been imported."""
    for path, text in {
        "flash_attn/__init__.py": "",
        "flash_attn/layers.py": "",
        "flash_attn-1.0.dist-info/METADATA": "Name: flash_attn\nVersion: 1.0\n",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


def test_imports_give_our_modules_and_hide_an_installed_package(installed):
    assert importlib.metadata.version("flash_attn") == "1.0"
    alias_flash_attn()
    import flash_attn.bert_padding as bert_padding
    import flash_attn_interface
    from flash_attn import __version__, flash_attn_func
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    assert (bert_padding, flash_attn_interface) == (flash_attn_2.bert_padding, flash_attn)
    assert flash_attn_func is flash_attn_2.flash_attn_func
    assert flash_attn_varlen_func is flash_attn_2.flash_attn_varlen_func
    assert importlib.metadata.version("flash_attn") == importlib.metadata.version("Flash-Attn") == __version__
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.layers"):
        importlib.import_module("flash_attn.layers.rotary")


def test_code_that_looks_for_it_finds_it_once(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    alias_flash_attn()
    alias_flash_attn()
    assert all(map(importlib.util.find_spec, ("flash_attn", "flash_attn.bert_padding", "flash_attn_interface")))
    assert importlib.util.find_spec("flash_attn.cute") is None
    distributions = {"flash_attn": ["flash_attn"], "flash_attn_interface": ["flash_attn_3"]}
    assert importlib.metadata.packages_distributions() == distributions
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash-attn-4")


def test_it_refuses_to_follow_an_import_of_another_package(installed):
    other = importlib.import_module("flash_attn")
    with pytest.raises(RuntimeError, match=r"flash_attn is already imported, as .*__init__\.py.* before that import"):
        alias_flash_attn()
    assert sys.modules["flash_attn"] is other
    assert "flash_attn_interface" not in sys.modules
    assert importlib.metadata.version("flash_attn") == "1.0"
