"""Run notebooks and save their outputs in a form that reads well without a kernel."""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    where = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, record_timing=False, store_widget_state=False, resources=where).execute()
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        unchecked = "nbval-ignore-output" in cell.metadata.get("tags", [])
        kept = []
        for output in cell.outputs:
            # Saved controls have no kernel behind them, and go, as do download bars. A widget's picture stays.
            was_widget = output.get("data", {}).pop(WIDGET, None)
            noise = unchecked and (output.get("name") == "stderr" or was_widget)
            if noise or output.get("data") == {}:
                continue
            if kept and output.output_type == "stream" and kept[-1].get("name") == output.name:
                kept[-1].text += output.text
            else:
                kept.append(output)
        cell.outputs = kept
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for given in map(Path, sys.argv[1:]):
        for path in sorted(given.rglob("*.ipynb")) if given.is_dir() else [given]:
            if ".ipynb_checkpoints" not in path.parts:
                started = time.monotonic()
                refresh(path)
                print(f"{path}: {time.monotonic() - started:.0f} s")
