"""The shape of the source: its layers, and the habits that keep the textbook readable."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "transport", "comm", "runtime", "sharding", "solver", "layers", "pipeline", "policies", "models",
    "checkpoints", "kernels", "decoder", "planner", "widgets", "exercises", "cli",
]  # fmt: skip
MACHINERY = {"transport", "runtime", "checkpoints", "kernels", "widgets", "exercises", "cli", "machinery"}
INTERNALS = {"torch_internals.py", "transformers_internals.py"}
FILES = sorted(ROOT.glob("lablib/*/**/*.py"))
TEXTBOOK = [
    path for path in FILES if path.name == "reference.py" or not MACHINERY & set(path.relative_to(ROOT).parts)
]


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imported_names(path):
    """In full, also those that a function imports."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imported_modules(path):
    ours = {name_of(file) for file in FILES}
    names = [name for name in imported_names(path) if name.startswith("lablib")]
    return {name if name in ours else name.rpartition(".")[0] for name in names}


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_folder_imports_only_those_above_it(path):
    allowed = LAYERS[: LAYERS.index(name_of(path).split(".")[1]) + 1]
    assert {name.partition(".")[2].partition(".")[0] for name in imported_modules(path)} <= set(allowed)


def test_no_import_runs_in_a_circle():
    graph = {name_of(path): imported_modules(path) for path in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def our_own_names():
    names = {"_replace", "_asdict", "_fields", "_current_frames", "_logger"}  # Python's, and llama.cpp's
    for path in (path for path in FILES if path.name not in INTERNALS):
        for node in nodes(path):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
    return names - {"_parameters", "_modules", "_buffers", "_apply"} | {"_overflowed"}


def test_private_parts_of_torch_and_transformers_live_in_one_file_each():
    ours = our_own_names()
    found = []
    for path in (path for path in FILES if path.name not in INTERNALS):
        foreign = [name for name in imported_names(path) if not name.startswith("lablib")]
        found += [(name_of(path), name) for name in foreign if any(map(is_private, name.split(".")))]
        attributes = {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)}
        found += [(name_of(path), name) for name in attributes - ours if is_private(name)]
    assert found == []


@pytest.mark.parametrize("path", TEXTBOOK, ids=name_of)
def test_the_textbook_takes_one_step_to_a_line(path):
    packed = []
    for node in nodes(path):
        if isinstance(node, ast.NamedExpr):
            packed.append(f"line {node.lineno}: a walrus")
        if isinstance(node, ast.Assign):
            pairwise = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
            if pairwise or len(node.targets) > 1:
                packed.append(f"line {node.lineno}: several assignments")
        if isinstance(node, ast.IfExp) and isinstance(node.orelse, ast.IfExp):
            packed.append(f"line {node.lineno}: a chain of conditions")
    assert packed == []


@pytest.mark.parametrize("path", TEXTBOOK, ids=name_of)
def test_the_textbook_has_no_plumbing(path):
    plumbing = (
        "socket",
        "ctypes",
        "mmap",
        "threading",
        "multiprocessing",
        "torch.distributed.distributed_c10d",
    )
    assert not [name for name in imported_names(path) if name.startswith(plumbing)]
    assert not re.search("(?i)semaphore", path.read_text())


def reading_paths():
    """From the reading guide: for each path, its files and what to read in each."""
    guide = (ROOT / "docs/reading.md").read_text().partition("## Six paths")[2].partition("\n## ")[0]
    for section in guide.split("### ")[1:]:
        steps = re.findall(r"(?m)^\d\. \[.*?\]\(\.\./(.*?)\): (.*)", section)
        yield pytest.param(
            {ROOT / file: re.findall("`(.*?)`", names) for file, names in steps}, id=section.splitlines()[0]
        )


def lines_of(path, dotted_name):
    """Of a function, class or constant, with its comments and docstring. Blank lines do not count."""
    node = ast.parse(path.read_text())
    for name in dotted_name.split("."):
        (node,) = [
            child
            for child in node.body
            if name
            == (
                ast.unparse(child.targets[0]) if isinstance(child, ast.Assign) else getattr(child, "name", "")
            )
        ]
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return sum(bool(line.strip()) for line in path.read_text().splitlines()[first - 1 : node.end_lineno])


@pytest.mark.parametrize("steps", list(reading_paths()))
def test_a_reading_path_is_short_and_stays_in_the_textbook(steps):
    lines = sum(lines_of(path, name) for path, names in steps.items() for name in names)
    print(f"{len(steps)} files, {lines} lines")
    assert 0 < len(steps) <= 4 and lines <= 200
    assert set(steps) <= set(TEXTBOOK)
