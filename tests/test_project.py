"""The shape of the project: a light import, links that work, and notebooks that nbval really checks."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [path for path in sorted(ROOT.glob("labs/**/*.ipynb")) if ".ipynb_checkpoints" not in path.parts]


def test_importing_loads_nothing_heavy_and_starts_nothing(tmp_path):
    heavy = {"IPython", "ipywidgets", "matplotlib", "numba", "triton", "transformers", "scipy"}
    code = f"""
import sys, threading, psutil, torch
by_torch = set(sys.modules)
import lablib
print({heavy} & set(sys.modules) - by_torch, threading.active_count(), psutil.Process().children())"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set() 1 []\n"


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def public_surface():
    for module in [
        name
        for name in (
            "",
            ".comm",
            ".sharding.patterns",
            ".policies.rules",
            ".widgets",
            ".exercises",
            ".kernels",
        )
        if importlib.util.find_spec(f"lablib{name}")
    ]:
        module = importlib.import_module(f"lablib{module}")
        for name in module.__all__:
            thing, label = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield label + (signature(thing) if callable(thing) else "")
                continue
            yield label + (signature(thing.__init__) if inspect.isfunction(thing.__init__) else "")
            ours = [cls for cls in thing.__mro__ if cls.__module__.startswith("lablib")]
            members = {key for cls in ours for key in [*vars(cls), *inspect.get_annotations(cls)]}
            for key in sorted(key for key in members if not key.startswith("_")):
                member = getattr(thing, key, None)
                yield f"{label}.{key}" + (
                    signature(member) if inspect.isroutine(member) and callable(member) else ""
                )


def test_the_public_surface_is_the_one_we_promised():
    """After adding to it on purpose, run with UPDATE_SNAPSHOT=1. A line that has been released must never go."""
    snapshot, now = ROOT / "tests/public_api.txt", list(public_surface())
    if os.environ.get("UPDATE_SNAPSHOT"):
        snapshot.write_text("\n".join(now) + "\n")
    assert now == snapshot.read_text().splitlines()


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
    code = "\n".join(cell.source for cell in cells)
    assert "Cluster(" not in code or "cluster.close()" in cells[-1].source


def test_links_between_our_own_pages_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("labs/**/README.md"), *NOTEBOOKS]:
        text = path.read_text()
        if path.suffix == ".ipynb":
            text = "\n".join(
                cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "markdown"
            )
        for target in re.findall(r"\]\(([^)#:\s]+\.\w+)(?:#[^)]*)?\)", re.sub(r"(?s)```.*?```", "", text)):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
