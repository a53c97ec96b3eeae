"""A learner works in a notebook, leaves, and comes back. The tests are one story, and run in order."""

import base64
import contextlib
import functools
import os
from pathlib import Path

import nbformat
import pytest
from driver import PATIENCE, execute, open_page, serving, shows, wait_for_kernel, write_notebook
from helpers import eventually

from lablib import widgets
from lablib.cli import course

NOTEBOOK = "01_sharding_specs/my wörk #1.ipynb"
CELLS = [
    "from lablib import widgets\nprint('above')\nwidgets.layout_explorer()",
    "widgets.schedule_explorer()",
    "import exercises, solutions\nexercises.local_shape.check(solutions.local_shape)",
]
LINE = "Run the cell for its controls"


class Learner:
    def __init__(self, chromium, home):
        self.chromium = chromium
        self.home = home
        self.running = contextlib.ExitStack()

    def start(self):
        self.running.close()
        command = "lablib lab course --no-browser --port=0"
        server = self.running.enter_context(serving(self.home, *command.split()))
        self.page, _ = open_page(self.chromium, server.address())
        self.running.callback(self.page.close)
        self.page.set_default_timeout(PATIENCE * 1000)

    def cell(self, index):
        tab = self.page.evaluate("jupyterapp.shell.currentWidget.id")
        return self.page.locator(f"[id='{tab}'] .jp-CodeCell .jp-OutputArea").nth(index)

    def choose(self, spec):
        self.cell(0).locator("select").select_option(spec)
        assert shows(self.cell(0), layout(spec))

    def front_tab(self):
        return self.page.evaluate("jupyterapp.shell.currentWidget.context.path")

    def screenshot(self, name):
        if folder := os.environ.get("LABLIB_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder) / f"{name}.png")

    def sees_controls(self, spec):
        self.cell(0).locator("select").wait_for()
        assert shows(self.cell(0), layout(spec))
        assert LINE not in self.cell(0).inner_text()

    def sees_only_pictures(self, spec):
        for index, png in enumerate([layout(spec), widgets.schedule_explorer().picture.png]):
            cell = self.cell(index)
            cell.get_by_text(LINE).wait_for()
            assert shows(cell, png)
            assert not cell.locator("input:visible, select:visible").count()
            assert "widget" not in cell.inner_text() and cell.inner_text().count(LINE) == 1
        assert "above" in self.cell(0).inner_text()


@functools.cache
def layout(spec):
    return widgets.layout_explorer(spec=spec).picture.png


@pytest.fixture(scope="module")
def learner(chromium, tmp_path_factory):
    learner = Learner(chromium, tmp_path_factory.mktemp("learner"))
    course.copy_course(learner.home / "course", None)
    write_notebook(learner.home / "course" / NOTEBOOK, *CELLS)
    with learner.running:
        tabs = learner.home / "course/.lablib/workspaces/default-37a8.jupyterlab-workspace"
        tabs.parent.mkdir(parents=True)
        tabs.write_text('{"data": {"lay')  # as a power cut leaves it
        learner.start()
        assert learner.front_tab() == NOTEBOOK
        execute(learner.page, "notebook:run-all-cells")
        yield learner


def test_live_controls_have_one_picture_and_no_line(learner):
    learner.sees_controls("S0S1")
    learner.screenshot("live")


def test_controls_still_work_after_the_page_is_reloaded(learner):
    execute(learner.page, "docmanager:save")
    learner.page.reload()
    wait_for_kernel(learner.page)
    learner.sees_controls("S0S1")
    learner.choose("RS1")


def test_a_restart_of_the_kernel_leaves_the_last_picture_and_takes_the_controls_away(learner):
    execute(learner.page, "notebook:run-all-cells")
    learner.sees_controls("S0S1")
    learner.choose("S1R")
    learner.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    learner.sees_only_pictures("S1R")
    learner.screenshot("kernel-restarted")


def test_a_restart_of_the_server_returns_to_the_notebook_its_pictures_and_its_ticks(learner):
    wait_for_kernel(learner.page)
    execute(learner.page, "notebook:run-all-cells")
    learner.sees_controls("S0S1")
    learner.choose("RS0")
    copy = learner.cell(0).locator(".jp-RenderedImage img").first
    assert eventually(lambda: base64.b64encode(layout("RS0")).decode() in copy.get_attribute("src"), PATIENCE)
    execute(learner.page, "docmanager:save")
    write_notebook(learner.home / "course/saved later.ipynb")  # the tab in front counts for more
    learner.start()
    assert learner.front_tab() == NOTEBOOK
    learner.cell(1).get_by_text("model not found").wait_for(state="attached")  # JupyterLab has given up
    learner.sees_only_pictures("RS0")
    learner.screenshot("reopened")
    assert "Exercises done: 1 of" in (learner.home / "log").read_text()


def test_the_saved_file_has_the_picture_and_the_line_for_readers_without_jupyter(learner):
    outputs = nbformat.read(learner.home / "course" / NOTEBOOK, 4).cells[0].outputs
    line, picture = (output.data for output in outputs[-2:])
    assert LINE in line["text/html"] and base64.b64decode(picture["image/png"]) == layout("RS0")


def test_a_notebook_from_someone_else_shows_its_pictures(learner):
    """JupyterLab does not trust it, and drops its style sheets."""
    notebook = nbformat.read(learner.home / "course" / NOTEBOOK, 4)
    notebook.cells[0].source += "  # edited elsewhere"
    nbformat.write(notebook, learner.home / "course/untrusted.ipynb")
    execute(learner.page, "docmanager:open", path="untrusted.ipynb")
    learner.page.wait_for_function("jupyterapp.shell.currentWidget.context.path === 'untrusted.ipynb'")
    learner.sees_only_pictures("RS0")
    assert not learner.cell(0).locator("style").count()
    learner.screenshot("untrusted")


def test_running_the_cell_brings_the_controls_back(learner):
    wait_for_kernel(learner.page)
    execute(learner.page, "notebook:run-cell")
    learner.sees_controls("S0S1")
    learner.choose("RS1")
    assert LINE in learner.cell(1).inner_text()


def test_shutting_the_kernel_down_leaves_the_last_picture_too(learner):
    learner.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    learner.sees_only_pictures("RS1")
