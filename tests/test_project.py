"""The shape of the project: a light import, links that work, and notebooks that nbval really checks."""

import importlib
import re
import subprocess
import sys

import nbformat
import pytest
from notebooks import NOTEBOOKS, ROOT


def test_importing_loads_nothing_heavy_and_starts_nothing(tmp_path):
    heavy = {"IPython", "ipywidgets", "matplotlib", "numba", "triton", "transformers", "scipy"}
    code = f"""
import sys, threading, psutil, torch
by_torch = set(sys.modules)
import lablib
print({heavy} & set(sys.modules) - by_torch, threading.active_count(), psutil.Process().children())"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set() 1 []\n"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_cannot_pass_nbval_falsely(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    tags = [cell.metadata.get("tags", []) for cell in cells]
    assert [cell.execution_count for cell in cells] == list(
        range(1, len(cells) + 1)
    )  # unrun cells are not compared
    assert sum("nbval-ignore-output" in own for own in tags) <= len(cells) / 10
    for cell, own in zip(cells, tags):
        assert "NBVAL_" not in cell.source, "use cell tags: a comment above %%ranks would disable the cell"
        assert not re.search(r"\n\s*%%ranks", cell.source)
        assert ("raises-exception" in own) == any(output.output_type == "error" for output in cell.outputs)
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
    assert path.stat().st_size < 1e6 and not re.search(r"site-packages|/tmp/|/home/|/root/", path.read_text())
    assert str(ROOT) + "/" not in path.read_text()


def test_links_between_our_own_pages_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("labs/**/README.md"), *NOTEBOOKS]:
        text = path.read_text()
        if path.suffix == ".ipynb":
            text = "\n".join(
                cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "markdown"
            )
        for target in re.findall(r"\]\(([^)#:\s]+\.\w+)(?:#[^)]*)?\)", re.sub(r"(?s)```.*?```", "", text)):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"


@pytest.mark.parametrize(
    "path",
    [*NOTEBOOKS, *sorted(ROOT.glob("labs/*/*.py")), *sorted(ROOT.glob("examples/*.py"))],
    ids=lambda path: path.name,
)
def test_the_course_imports_only_public_names(path):
    code = path.read_text()
    if path.suffix == ".ipynb":
        code = "\n".join(cell.source for cell in nbformat.reads(code, 4).cells if cell.cell_type == "code")
    assert not re.search(r"(?m)^\s*import lablib\.", code)
    for module, names in re.findall(r"from (lablib\S*) import (\([^)]*\)|.*)", code):
        assert module.removeprefix("lablib") in (
            "",
            ".comm",
            ".exercises",
            ".kernels",
            ".patterns",
            ".rules",
            ".widgets",
        )
        public = {*importlib.import_module(module).__all__, "widgets"}
        assert set(re.findall(r"\w+", names)) <= public
