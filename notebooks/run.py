"""Execute the notebooks: `python notebooks/run.py [FOLDER]` writes them to FOLDER, or in place."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
NOTEBOOKS = sorted(HERE.glob("*.ipynb"))


async def execute(path: Path, folder: Path) -> bool:
    """Run every cell, even after one that fails, and say whether none did."""
    notebook, began = nbformat.read(path, 4), time.perf_counter()
    client = NotebookClient(notebook, allow_errors=True, record_timing=False, coalesce_streams=True)
    try:
        with tempfile.TemporaryDirectory() as empty:  # a notebook needs no other file
            await client.async_execute(cwd=empty)
    except RuntimeError as error:  # the kernel died, which must not cost the other notebooks
        problems = [str(error)]
    else:
        problems = []
    for outputs in (cell.outputs for cell in notebook.cells if cell.cell_type == "code"):
        problems += [f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"]
        for warning in [output for output in outputs if output.get("name") == "stderr"]:
            outputs.remove(warning)  # it may name this machine's paths
            print(warning.text, file=sys.stderr)
    nbformat.write(notebook, folder / path.name)
    print(f"{path.name}: {time.perf_counter() - began:.0f} s", *problems, sep="\n  ", flush=True)
    return not problems


async def main(folder: Path) -> bool:
    """One after another, since they time the GPU."""
    folder.mkdir(parents=True, exist_ok=True)
    return all([await execute(path, folder) for path in NOTEBOOKS])


if __name__ == "__main__":
    sys.exit(not asyncio.run(main(Path(sys.argv[1]) if sys.argv[1:] else HERE)))
