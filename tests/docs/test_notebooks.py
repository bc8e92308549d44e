"""The notebooks, at their small sizes on the CPU."""

import asyncio
import json
import re

import pytest

from tests.support import ROOT
from tests.support.backends import missing
from tests.support.hub import smollm2

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# In per cent. Rounding to bf16 costs 0.17, and the DeepSeek layer does so three times.
ERRORS = {"1": [0.2, 0.2], "2": [0.2, 7, 4, 3.5, 2, 18, 15.5], "3": [0.2, 0.2, 0.2], "4": [0.35], "5": []}


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return request.param


def printed(cell):
    return "".join("".join(output.get("text", "")) for output in cell.get("outputs", []))


def test_it_runs_without_a_gpu(notebook, tmp_path, monkeypatch):
    try:
        from notebooks.run import execute
    except ImportError as error:
        missing(f"the notebooks need their extra: {error}")
    if "real-model" in notebook.name:
        pytest.importorskip("transformers")
        smollm2()
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "-1")
    assert asyncio.run(execute(notebook, tmp_path))

    cells = json.loads((tmp_path / notebook.name).read_text())["cells"]
    for cell in cells:
        assert (printed(cell) == "This cell needs a GPU.\n") == cell["source"][0].startswith("if GPU:")
    errors = [float(error) for cell in cells for error in re.findall(r"(\S+)%", printed(cell))]
    assert all(error <= allowed for error, allowed in zip(errors, ERRORS[notebook.name[0]], strict=True)), errors
    if "real-model" in notebook.name:
        before, after = (printed(cell) for cell in cells if "complete(" in "".join(cell["source"]))
        assert ("violet" in before, "violet with seven green stripes" in after) == (False, True)


def test_its_saved_outputs_hold_no_error_and_no_path(notebook):
    outputs = [output for cell in json.loads(notebook.read_text())["cells"] for output in cell.get("outputs", [])]
    for output in outputs:
        assert output["output_type"] != "error"
        assert not re.search(r"(?<!\w)/\w+/", "".join(output.get("text") or output["data"]["text/plain"]))
