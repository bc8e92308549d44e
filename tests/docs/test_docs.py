"""The pages under docs/: their examples run, their links lead somewhere, and they name all that is public.

A page's examples run from top to bottom as a reader would paste them, starting with no names. One that opens with
```python gpu runs only on a GPU. For a GPU, the line `CODE  # for a GPU: OTHER` of a page's setup becomes `OTHER`.
"""

import inspect
import json
import re
from pathlib import Path

import pytest

import rtc_attn
from tests.support import ROOT
from tests.support.backends import make_backend, needs_module
from tests.support.hub import smollm2

DOCS = ROOT / "docs"
PAGES = {path.relative_to(DOCS).as_posix(): path.read_text() for path in sorted(DOCS.rglob("*.md"))}
NOTEBOOKS = [f"../notebooks/{path.name}" for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
FUNCTIONS = [name for name in rtc_attn.__all__ if inspect.isfunction(getattr(rtc_attn, name))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.M | re.S)
HAVE_OWN_TESTS = ("development.md", "distributed.md", "pytorch.md")
NATIVE_MOVES = ("moving/flashinfer.md",)  # to our own calls, with no module in compat


def sections(text):
    """The text under each heading of the second level."""
    prose = FENCE.sub(lambda fence: "." * len(fence[0]), text)
    headings = list(re.finditer(r"^## (.*)", prose, re.M))
    ends = [heading.start() for heading in headings[1:]] + [None]
    return {heading[1]: text[heading.end() : end] for heading, end in zip(headings, ends, strict=True)}


def run_examples(page, on_gpu=False):
    text, names = PAGES[page], {}
    for fence in FENCE.finditer(text):
        kind, code = fence.groups()
        if kind.startswith("py"):
            assert kind in ("python", "python gpu")
            if on_gpu:
                code = re.sub(r"^.*  # for a GPU: ", "", code, flags=re.M)
            padding = "\n" * text.count("\n", 0, fence.start(2))  # so that a traceback shows the page's own lines
            compiled = compile(padding + code, str(DOCS / page), "exec")
            if on_gpu or kind == "python":
                exec(compiled, names)


@pytest.mark.usefixtures("undone_aliases")
@pytest.mark.parametrize("page", [page for page in PAGES if "```py" in PAGES[page] and page not in HAVE_OWN_TESTS])
def test_the_examples_run(page):
    if "import torch" in PAGES[page]:
        needs_module("torch")
    run_examples(page)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "page",
    [page for page, text in PAGES.items() if re.search("```python gpu|cupy as xp", text)]
    + ["training.md", "moving/sdpa.md", "moving/flex-attention.md"],
)
def test_the_examples_run_on_a_gpu(page):
    make_backend("torch" if "import torch" in PAGES[page] else "cupy")  # skips if there is no GPU
    run_examples(page, on_gpu=True)


def test_the_distributed_examples_run_as_one_rank(monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    from_torchrun = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (from_torchrun | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    try:
        run_examples("distributed.md")
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def test_the_pytorch_examples_run():
    pytest.importorskip("transformers")
    smollm2()
    run_examples("pytorch.md")


def words_in_code(text):
    code = [code for _, code in FENCE.findall(text)] + re.findall(r"`([^`]+)`", FENCE.sub("", text))
    return set(re.findall(r"\w+", " ".join(code)))


def parameters(function):
    named = (p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD)
    return {parameter.name: parameter.default for parameter in named if parameter.name != "self"}


def section_of(name):
    """The section of a call, on the page that api.md links to for it."""
    (page,) = set(re.findall(rf"\[[^]]*`{name}`[^]]*\]\((api/[^)#]*)", PAGES["api.md"]))
    return next(text for heading, text in sections(PAGES[page]).items() if name in heading.split())


def test_the_reference_has_every_public_name():
    assert set(rtc_attn.__all__) <= words_in_code(PAGES["api.md"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_call_has_every_keyword_in_its_section_or_in_one_that_it_cites(name):
    text = section_of(name)
    cited = re.findall(r"(?:keyword|hints) of `(\w+)`", text)
    cited += [second for first in cited for second in re.findall(r"keyword of `(\w+)`", section_of(first))]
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


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("moving/") and page not in NATIVE_MOVES])
def test_a_page_on_moving_starts_with_its_import_and_has_every_call(page):
    module = f"rtc_attn.compat.{Path(page).stem.replace('-', '_')}"
    assert PAGES[page].splitlines()[3].startswith(f"from {module} import")
    assert set(needs_module(module).__all__) <= words_in_code(PAGES[page])


def links_of(page):
    """The file and the anchor of each link that stays in the repository."""
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", text))
    return [((page.parent / file if file else page).resolve(), anchor) for file, anchor in links]


@pytest.mark.parametrize("page", ["../README.md", "../CHANGELOG.md", *NOTEBOOKS, *PAGES])
def test_every_link_leads_somewhere(page):
    for target, anchor in links_of(DOCS / page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_page_can_be_reached_from_the_readme():
    reached = [(ROOT / "README.md").resolve()]
    for page in reached:
        reached += {target for target, _ in links_of(page) if target.suffix == ".md" and target not in reached}
    assert {(DOCS / page).resolve() for page in PAGES} <= set(reached)
