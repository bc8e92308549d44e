"""The pages under docs/: their examples run, their links lead somewhere, and they name all that is public.

A page's examples run in order and share their names. One that opens with ```python gpu runs only on a GPU, and one that
opens with ```py is a sketch, and is only parsed.
"""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import rtc_attn
from tests.backends import Torch, make_backend, missing
from tests.doc_arrays import GIVEN, ON_THE_CPU

DOCS = Path(__file__).parent.parent / "docs"
PAGES = {path.relative_to(DOCS).as_posix(): path.read_text() for path in sorted(DOCS.rglob("*.md"))}
FUNCTIONS = [name for name in rtc_attn.__all__ if inspect.isfunction(getattr(rtc_attn, name))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.M | re.S)


def sections(text):
    """The text under each heading of the first two levels."""
    prose = FENCE.sub(lambda fence: "." * len(fence[0]), text)
    headings = list(re.finditer(r"^##? (.*)", prose, re.M))
    ends = [heading.start() for heading in headings[1:]] + [None]
    return {heading[1]: text[heading.end() : end] for heading, end in zip(headings, ends, strict=True)}


def run_examples(page, backend, changes):
    rng = np.random.default_rng(0)
    names = {
        "rtc_attn": rtc_attn,
        "np": np,
        "normal": lambda *shape: backend.put(rng.normal(size=shape).astype("bfloat16")),
        "zeros": lambda shape, dtype: backend.put(np.zeros(shape, dtype)),
        "ints": lambda values: backend.put(np.array(values, np.int32)),
    }
    for heading, text in sections(PAGES[page]).items():
        exec(GIVEN.get(page, {}).get(heading, ""), names)
        for kind, code in FENCE.findall(text):
            if kind == "pycon":
                code = "".join(example.source for example in doctest.DocTestParser().get_examples(code))
            for old, new in changes.items():
                code = code.replace(old, new)
            if kind.startswith("py"):
                compiled = compile(code, f"<{page}, {heading}>", "exec")
                if kind != "py" and (kind != "python gpu" or backend.has_kernels):
                    exec(compiled, names)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```py" in text and page not in ON_THE_CPU])
def test_the_examples_run(page):
    run_examples(page, make_backend("reference"), {})


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python gpu" in text])
def test_the_examples_run_on_a_gpu(page):
    run_examples(page, make_backend("cupy"), {})


def test_the_distributed_examples_run_as_one_rank():
    distributed = pytest.importorskip("torch.distributed")
    try:
        run_examples("distributed.md", Torch("cpu"), ON_THE_CPU["distributed.md"])
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def test_the_pytorch_examples_run():
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"), timeout=10)
    except Exception as error:
        missing(f"the Hugging Face hub cannot be reached ({type(error).__name__})")
    run_examples("pytorch.md", Torch("cpu"), ON_THE_CPU["pytorch.md"])


def words_in_code(text):
    code = [code for _, code in FENCE.findall(text)] + re.findall(r"`([^`]+)`", FENCE.sub("", text))
    return set(re.findall(r"\w+", " ".join(code)))


def parameters(function):
    named = (p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD)
    return {parameter.name: parameter.default for parameter in named if parameter.name != "self"}


def section_of(name):
    return next(text for heading, text in sections(PAGES["api.md"]).items() if name in heading.split())


def test_the_reference_has_every_public_name():
    assert set(rtc_attn.__all__) <= words_in_code(PAGES["api.md"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_call_has_every_keyword_in_its_section_or_in_one_that_it_cites(name):
    text = section_of(name)
    cited = re.findall(r"(?:keyword|hints) of `(\w+)`", text)
    assert parameters(getattr(rtc_attn, name)).keys() <= words_in_code(text + "".join(map(section_of, cited)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_signature_is_shown_as_it_is(name):
    (shown,) = re.findall(rf"^{name}\((.*?)\)(?: ->[^\n]*)?$", section_of(name), re.M | re.S)
    stand_in = eval(f"(lambda {shown.removesuffix(', ...')}: None)")
    ours, theirs = (inspect.signature(function).parameters for function in (getattr(rtc_attn, name), stand_in))
    assert [ours[key].replace(annotation=inspect.Parameter.empty) for key in theirs] == list(theirs.values())
    assert shown.endswith("...") or list(theirs) == list(ours)


@pytest.mark.parametrize(
    ("page", "kind"),
    [
        ("masks.md", rtc_attn.ColumnMask),
        ("kv-cache.md", rtc_attn.PagedKVCache),
        ("variants.md", rtc_attn.experimental.Variant),
        ("compiling.md", rtc_attn.Kernels),
    ],
)
def test_a_class_has_every_member_and_keyword_on_its_page(page, kind):
    members = {name: getattr(kind, name) for name in vars(kind) if name == "__init__" or not name.startswith("_")}
    keywords = {key for member in members.values() if callable(member) for key in parameters(member)}
    assert members.keys() - {"__init__"} | keywords <= words_in_code(PAGES[page])


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("moving/")])
def test_a_page_on_moving_starts_with_its_import_and_has_every_call(page):
    module = f"rtc_attn.compat.{Path(page).stem.replace('-', '_')}"
    assert PAGES[page].splitlines()[3].startswith(f"from {module} import")
    assert set(importlib.import_module(module).__all__) <= words_in_code(PAGES[page])


@pytest.mark.parametrize("page", ["../README.md", *PAGES])
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", (DOCS / page).read_text())):
        target = (DOCS / page).parent / file if file else DOCS / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
