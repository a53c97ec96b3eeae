"""Read the course's notebooks, and run them as a learner who experiments would."""

import ast
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [path for path in sorted(ROOT.glob("labs/**/*.ipynb")) if ".ipynb_checkpoints" not in path.parts]


def number(path):
    """'2.3', or '0' for the tour."""
    own = str(int(path.stem[:2]))
    return own if path.parent.name == "labs" else f"{int(path.parent.name[:2])}.{own}"


def numbered(wanted):
    return next(path for path in NOTEBOOKS if number(path) == wanted)


def tags(cell):
    return cell.metadata.get("tags", [])


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def parse(cell):
    return ast.parse(re.sub(r"(?m)^%.*", "", cell.source))


def constants_cell(cells):
    return next((cell for cell in cells if "parameters" in tags(cell)), None)


def rank_counts(path):
    """The default, and those that the comment offers: `RANKS = 4  # 2 or 4: why`. None without ranks."""
    cell = constants_cell(code_cells(path))
    found = cell and re.search(r"(?m)^RANKS = (\d+)  # ([^:\n]*)", cell.source)
    return found and (int(found[1]), [int(count) for count in re.findall(r"\d+", found[2])])


@dataclass
class Thing:
    """One of a notebook's things to try."""

    number: int
    constants: dict  # from `NAME = value` in the question
    cells: list  # the python blocks of the question and the answer
    prints: list  # from: prints "..."
    stops_with: list  # from: stops with "..."


def things_to_try(path):
    prose = "\n\n".join(c.source for c in nbformat.read(path, as_version=4).cells if c.cell_type != "code")
    section = prose.partition("## Things to try")[2].split("\n## ")[0]
    items = r"(?ms)^\*\*(\d+)\.\*\* (.*?)<details><summary>Answer</summary>(.*?)</details>"
    return [
        Thing(
            int(label),
            dict(re.findall(r"`([A-Z][A-Z_0-9]*) = ([^`]+)`", question)),
            re.findall(r"(?s)```python\n(.*?)\n```", question + answer),
            re.findall(r'prints "([^"]+)"', answer),
            re.findall(r'stops with "([^"]+)"', answer),
        )
        for label, question, answer in re.findall(items, section)
    ]


def with_constants(path, constants):
    cells = code_cells(path)
    top = constants_cell(cells)
    for name, value in constants.items():
        top.source += f"\n{name} = {value}"
    return cells


class Stopped(Exception):
    """A cell raised an error that the notebook does not expect."""

    def __init__(self, cell, error):
        traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))
        super().__init__(f"this cell:\n{cell.source}\n\nstopped with {error.ename}:\n{traceback}")
        self.cell = cell
        self.error = error


class Learner:
    def __init__(self, client):
        self.client = client
        self.seen = ""

    def run(self, cell):
        if isinstance(cell, str):
            cell = nbformat.v4.new_code_cell(cell)
        self.client.nb.cells.append(cell)
        self.client.execute_cell(cell, len(self.client.nb.cells) - 1)
        errors = [output for output in cell.outputs if output.output_type == "error"]
        for output in cell.outputs:
            self.seen += output.get("text", "") + output.get("data", {}).get("text/plain", "") + "\n"
            self.seen += output.get("evalue", "")
        if "raises-exception" in tags(cell):
            assert errors, f"this cell should have raised an error:\n{cell.source}"
        elif errors:
            raise Stopped(cell, errors[0])

    def run_all(self, cells):
        for cell in cells:
            self.run(cell)


@contextmanager
def learner_at(path, **environment):
    """A fresh kernel in the notebook's folder."""
    environment = {**os.environ, **environment}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT)]))
    client = NotebookClient(
        nbformat.v4.new_notebook(),
        allow_errors=True,
        store_widget_state=False,
        resources={"metadata": {"path": str(path.parent)}},
    )
    with client.setup_kernel(env=environment):
        yield Learner(client)
