"""help() is enough for a notebook: every public name has its sections, and an example that runs as it is pasted."""

import ast
import doctest
import importlib
import inspect
import re

import pytest

from rtc_attn import compat

MODULES = ["", ".experimental", ".integrations.distributed", ".integrations.transformers"]
MODULES += [f".compat.{name}" for name in compat.__all__ if inspect.ismodule(getattr(compat, name))]
MODULES += [".compat", ".compat.sdpa", ".compat.flex_attention", ".compat.flash_attn_2.bert_padding"]


def check_text(name, thing):
    prose = (thing.__doc__ or "").split("Example:")[0]
    assert prose, f"{name} has no docstring"
    notation = "".join(re.findall(r"Notation:\n(.*?)\n\n", prose, re.S))
    symbols = re.findall(r"\b[A-Z]\w*", " ".join(re.findall(r"\[.*?\]", prose)))
    assert set(symbols) <= set(re.findall(r"\w+", notation)), f"{name} leaves a symbol undefined"
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if inspect.isroutine(function) and ".compat." not in name and not name.endswith("DecodePlan"):  # which is opaque
        assert inspect.signature(function).parameters.keys() - {"self"} <= set(re.findall(r"\w+", prose)), name


@pytest.mark.usefixtures("undone_aliases")
@pytest.mark.parametrize("path", [f"rtc_attn{module}" for module in MODULES])
def test_every_public_name_is_explained_and_its_example_runs(path, monkeypatch):
    if "integrations" in path:
        pytest.importorskip("transformers" if "transformers" in path else "torch.distributed")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if path.endswith(("sdpa", "flex_attention", "bert_padding")):
        pytest.importorskip("torch")
    module = importlib.import_module(path)
    public = {f"{path}.{name}": getattr(module, name) for name in module.__all__}
    public = {name: x for name, x in public.items() if not getattr(x, "__module__", "").startswith("torch.")}
    for name, thing in ({name: thing for name, thing in public.items() if callable(thing)} or {path: module}).items():
        check_text(name, thing)
        for section in ("Returns", "Raises", "Example") if inspect.isfunction(thing) else ("Example",):
            assert f"\n{section}:\n" in inspect.getdoc(thing), f"{name} has no {section}"
        for member in vars(thing).keys() - getattr(thing, "_fields", ()) if inspect.isclass(thing) else ():
            if member.islower() and not member.startswith("_"):
                check_text(f"{name}.{member}", getattr(thing, member))
                assert f".{member}" in thing.__doc__.split("Example:")[1], f"{name}'s example lacks {member}"
        session = doctest.DocTestParser().get_doctest(thing.__doc__, {}, name, None, 0)
        for example in session.examples:  # a notebook strips the prompts, and runs the printed results as code
            ast.literal_eval(example.want or "None")
        assert session.examples and not doctest.DocTestRunner(verbose=False).run(session).failed, name
