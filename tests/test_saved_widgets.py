"""What a widget leaves in a saved notebook. tests/browser/test_reopening.py looks at it in JupyterLab."""

import base64
from pathlib import Path

import nbformat

from lablib import widgets
from tools.refresh_notebooks import refresh


def test_a_refreshed_notebook_keeps_the_last_picture_and_the_line_but_no_controls(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    sources = [
        "from lablib import widgets\nexplorer = widgets.layout_explorer()\nexplorer",
        "explorer.controls['spec'].value = 'RS0'\nexplorer.controls['mesh'].value = 'nonsense'",
        "widgets.layout_explorer().controls['spec'].value = 'RR'  # never shown",
    ]
    path = tmp_path / "a.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
    refresh(path)
    shown, *others = nbformat.read(path, 4).cells
    line, picture = (output.data for output in shown.outputs)
    last = widgets.layout_explorer(spec="RS0")
    assert set(line) == {"text/html"} and "Run the cell for its controls" in line["text/html"]
    assert not any(cell.outputs for cell in others)
    assert set(picture) == {"image/png", "text/plain"} and picture["text/plain"] == repr(last)
    assert base64.b64decode(picture["image/png"]) == last.picture.png


def test_without_a_kernel_a_widget_is_only_its_picture(capsys):
    explorer = widgets.layout_explorer()
    explorer._ipython_display_()
    explorer.controls["spec"].value = "RR"
    assert capsys.readouterr().out == f"{widgets.layout_explorer()}\n"
