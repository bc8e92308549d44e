"""The layers of the package, the kernels and the tests, and the lists that have to keep up with the tree."""

import ast
import graphlib
import inspect
import re
from collections import Counter
from pathlib import PurePosixPath

import rtc_attn
from rtc_attn.catalog import FAMILIES, helper_specs
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit import sources
from tests.support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "rtc_attn").rglob("*.py")
    if path.parent.name != "rtc_attn" or not path.name.startswith("__")
}
LAYERS = [
    *("errors", "core", "jit", "runtime", "ops.operands", "ops.varlen"),
    *(family for family in FAMILIES if family.startswith("ops.")),
    *("experimental", "kernels", "paged_cache", "integrations", "compat", "catalog", "examples", "cli"),
]
# Within a family, these plan launches. The other modules check arguments, or hold the problem or the reference.
PLANNING = {"config", "decode", "dispatch", "launch", "mask_summary", "params", "prefill", "prefill_config", "project"}
PLANNING |= {"offset_scores", "padding", "prefill_choice", "spec", "split_kv", "tile_scheduler", "visible_blocks"}


def home_of(name):
    is_public = name in rtc_attn.__all__
    return getattr(rtc_attn, name).__module__.removeprefix("rtc_attn.") if is_public else name.rpartition(".")[0]


def imports_of(tree):
    """Lazy imports count, and those for type checkers do not."""
    hidden = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    for node in (node for top in tree.body if top not in hidden for node in ast.walk(top)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if name.startswith("rtc_attn."):
                name = name.removeprefix("rtc_attn.")
                yield name if name in MODULES else home_of(name)


IMPORTS = {(module, imported) for module, tree in MODULES.items() for imported in imports_of(tree)}


def layer(module):
    found = [number for number, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")]
    assert found, f"{module} is in no layer. A new family needs a row in catalog.py"
    return found[0]


def test_imports_only_go_down():
    assert [(module, imported) for module, imported in IMPORTS if layer(imported) > layer(module)] == []


def test_imports_form_no_circle():
    order = graphlib.TopologicalSorter()
    for module, imported in IMPORTS:
        order.add(module, imported)
    order.prepare()


def test_a_family_keeps_its_problem_its_reference_and_its_planning_apart():
    for module, imported in IMPORTS:
        (family, _, name), (other_family, _, other) = module.rpartition("."), imported.rpartition(".")
        if family.startswith("ops."):
            assert not (name == "problem" and other_family == family and other != "code"), (module, imported)
            assert not (name == "reference" and other in PLANNING), (module, imported)
            assert not (name in PLANNING and other_family == "runtime"), (module, imported)


def test_the_lower_layers_name_no_kernel_operation_or_argument():
    calls = [call for name in rtc_attn.__all__ if inspect.isfunction(call := getattr(rtc_attn, name))]
    names = {call.__name__ for call in calls} | {path.stem for path in ROOT.glob("kernel_src/**/*.cu")}
    names |= {name for call in calls for name in inspect.signature(call).parameters} - {"x"}
    for module in (module for module in MODULES if module.startswith(("core", "jit", "runtime"))):
        literals = {node.value for node in ast.walk(MODULES[module]) if isinstance(node, ast.Constant)}
        format_codes = {"q"} if module == "jit.structs" else set()  # the struct module's int64
        assert names & literals <= format_codes, module


def test_no_two_classes_have_one_name():
    names = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_catalog_has_every_kernel():
    listed = [spec.kernel for spec in helper_specs(TARGETS["sm_80"])] + [k for row in FAMILIES.values() for k in row]
    assert sorted(listed) == sorted(path.stem for path in ROOT.glob("kernel_src/**/*.cu"))


def test_the_wheel_has_every_package():
    listed = re.search(r"^packages = (\[.*?\])", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    folders = [path.parent.relative_to(ROOT) for top in ("rtc_attn", "cli") for path in ROOT.glob(f"{top}/**/*.py")]
    packages = {"rtc_attn." + ".".join(folder.parts) for folder in folders} | {"rtc_attn.kernel_src"}
    assert set(ast.literal_eval(listed[1])) == {name.replace("rtc_attn.rtc_attn", "rtc_attn") for name in packages}


KERNEL_LAYERS = [
    *("base", "target", "target/amd", "target/nvidia", "target/hopper", "tile", "elementwise", "kv_cache"),
    *("attention", "attention/decode", "attention/prefill", "attention/backward"),
    *("sparse", "mla", "mla_prolog", "block_attention", "compat"),
]


def kernel_layer(name):
    return KERNEL_LAYERS.index(str(PurePosixPath(name).parent))


def test_a_file_includes_only_from_its_own_layer_and_those_below():
    includes = {
        (path.relative_to(sources.ROOT).as_posix(), header)
        for path in sources.ROOT.rglob("*.cu*")
        for header in re.findall(r'^#include "(?!generated/)(.+)"', path.read_text(), re.MULTILINE)
    }
    assert {(name, header) for name, header in includes if kernel_layer(header) > kernel_layer(name)} == set()


def test_no_two_kernel_files_have_one_name():
    assert len({path.stem for path in sources.ROOT.rglob("*.cu")}) == len(list(sources.ROOT.rglob("*.cu")))


def test_no_file_imports_a_test_file():
    """What two files share belongs in tests/support, or in a conftest.py."""
    for path in ROOT.glob("tests/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        assert [line for line in imports if re.search(r"\btest_", line)] == [], path
