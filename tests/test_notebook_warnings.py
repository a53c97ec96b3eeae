"""nbval skips the output of cells that load a model, and a saved notebook drops it. But a learner sees it."""

import os
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
EXPLAINED = "will NOT tie"  # only where the prose quotes it


def up_to_the_last_load(path):
    notebook = nbformat.read(path, as_version=4)
    unchecked = ["nbval-ignore-output" in cell.metadata.get("tags", []) for cell in notebook.cells]
    loads = [i for i, cell in enumerate(notebook.cells) if unchecked[i] and "from_pretrained" in cell.source]
    return notebook.cells[: max(loads, default=-1) + 1]


NOTEBOOKS = [
    path for path in sorted(ROOT.glob("labs/**/[0-9]*.ipynb")) if ".ipynb_checkpoints" not in path.parts
]


@pytest.mark.full
@pytest.mark.parametrize("path", list(filter(up_to_the_last_load, NOTEBOOKS)), ids=lambda path: path.stem)
def test_transformers_gives_no_warning_that_the_notebook_does_not_explain(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.v4.new_notebook(cells=up_to_the_last_load(path))
    where = {"metadata": {"path": str(path.parent)}}
    nbclient.NotebookClient(notebook, store_widget_state=False, resources=where).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    lines = "".join(output.text for output in outputs if output.get("name") == "stderr").splitlines()
    warnings = [line for line in lines if "transformers" in line]
    if EXPLAINED in path.read_text():
        warnings = [line for line in warnings if EXPLAINED not in line]
    assert warnings == []
