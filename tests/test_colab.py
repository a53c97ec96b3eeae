"""The course with Colab's versions of IPython, ipywidgets, Numba and the rest. Colab itself is not involved.

A new environment gets those versions, and borrows all else, torch included, from the one that runs the tests.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import site
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import psutil
import pytest
from browser.driver import PATIENCE, shows, write_notebook
from helpers import eventually
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from notebooks import ROOT, Learner, code_cells, numbered
from test_docs import blocks
from test_labs import HANDLER, failure, printed

pytestmark = pytest.mark.full

VERSIONS = ROOT / "tests/data/colab-versions.txt"
# Each widget that the notebook has shown gets a message for each menu and slider, as a browser would send it.
MOVE_CONTROLS = """
def move_controls():
    import gc
    from lablib.widgets.explorer import Explorer

    for explorer in [each for each in gc.get_objects() if issubclass(type(each), Explorer)]:
        first = explorer.picture
        for control in explorer.controls.values():
            control = getattr(control, "_slider", control)
            if hasattr(control, "options"):
                control.set_state({"index": (control.index + 1) % len(control.options)})
            elif isinstance(control.value, int):
                control.set_state({"value": control.value + (1 if control.value < control.max else -1)})
            elif isinstance(control.value, tuple):
                control.set_state({"value": [control.min, control.min]})
        assert explorer._image.value == explorer.picture.png
        print("redrawn" if explorer.picture is not first else "the same")

move_controls()"""
VISIT = """
explorer = gallery.VISITS[name].make()
display(explorer)
for key, value, words in gallery.VISITS[name].moves:
    gallery.move(explorer.controls[key], value)
    assert words in explorer.picture.caption and explorer._image.value == explorer.picture.png, (name, key)"""


class Colab:
    def __init__(self, home):
        self.home = home
        self.python = home / "env/bin/python"
        self.folder = home / "content"  # empty, and nowhere near the course
        self.folder.mkdir()
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.environment |= {"IPYTHONDIR": str(home / "ipython"), "LABLIB_DEVICE": "cpu"}

    def run(self, *command, folder=None):
        done = subprocess.run(
            command, cwd=folder or self.home, env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def build(self):
        self.run(sys.executable, "-m", "venv", "env")
        pip = [self.python, "-m", "pip"]
        probe = [*pip, "download", "--no-deps", "--retries=0", "--timeout=20", "ipython==7.34.0"]
        if subprocess.run(probe, cwd=self.home, env=self.environment, capture_output=True).returncode:
            pytest.skip("pip reaches no package index, from which Colab's versions would come")
        (packages,) = self.home.glob("env/lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.run(*pip, "install", "--requirement", VERSIONS)

    def publish(self):
        """A repository of the working tree as it is now, and its URL."""
        repository = self.home / "repository"
        for name in "lablib", "labs", "docs", "examples":
            shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in "pyproject.toml", "README.md":
            shutil.copy(ROOT / name, repository)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for step in "init", "add .", "commit --message=all":
            self.run(*git, *step.split(), folder=repository)
        return f"file://localhost{repository}"

    def installed(self):
        return set(self.run(self.python, "-m", "pip", "list", "--local", "--format=freeze").split())

    @contextlib.contextmanager
    def learner(self):
        kernels = self.home / "kernels"
        (kernels / "colab").mkdir(parents=True, exist_ok=True)
        command = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        (kernels / "colab/kernel.json").write_text(json.dumps({"argv": command, "display_name": "colab"}))
        specs = KernelSpecManager(kernel_dirs=[str(kernels)])
        client = NotebookClient(nbformat.v4.new_notebook(), allow_errors=True, store_widget_state=False)
        client.km = AsyncKernelManager(kernel_name="colab", kernel_spec_manager=specs)
        with client.setup_kernel(env=self.environment, cwd=str(self.folder)):
            learner = Learner(client)
            learner.run(HANDLER)
            yield learner


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("there is no git on the PATH")
    colab = Colab(tmp_path_factory.mktemp("colab").resolve())
    colab.build()
    (cell,) = blocks("docs/install.md", "ipython")
    before = colab.installed()
    with colab.learner() as learner:
        colab.said = printed(learner, cell.replace("URL", colab.publish()))
        learner.run("import exercises")  # with no restart
    colab.changed = before ^ colab.installed()
    # Only the first kernel needs to install.
    colab.set_up = "\n".join(line for line in cell.splitlines() if not line.startswith("%pip"))
    yield colab
    shutil.rmtree(colab.home / "env")


def test_the_documented_cell_installs_lablib_and_changes_nothing_else(colab):
    assert [line.partition("==")[0] for line in colab.changed] == ["lablib"]
    assert re.search(
        rf"Importing from {re.escape(str(colab.home))}/env/.*/lablib/course/labs/02_", colab.said
    )
    assert {"ipython==7.34.0", "ipywidgets==7.7.1", "numba==0.61.2"} <= colab.installed()


@pytest.mark.parametrize("number", ["0", "1.1", "2.1", "3.1", "4.2"])
def test_a_notebook_runs_with_its_widgets_and_exercises(colab, number):
    cells = code_cells(numbered(number))
    with colab.learner() as learner:
        learner.run(colab.set_up.replace("%lab 2", "" if number == "0" else f"%lab {number[0]}"))
        learner.run_all(cells)
        assert "UsageError" not in learner.seen and "slower torch kernels" not in learner.seen
        outputs = [output.get("data", {}) for cell in cells for output in cell.outputs]
        assert any("image/png" in output for output in outputs)

        widgets = sum("lablib-note" in output.get("text/html", "") for output in outputs)
        assert printed(learner, MOVE_CONTROLS).count("redrawn") >= widgets

        if number != "0":
            name = re.search(r"exercises\.(\w+)\.check\(", "\n".join(cell.source for cell in cells))[1]
            answer = printed(learner, f"print(exercises.{name}.solution())")
            learner.run_all(["from solutions import *", answer])
            assert printed(learner, f"print(exercises.{name}.check({name}))").endswith(f"✓ {name}: correct.")
    assert not list(colab.folder.iterdir())


def test_errors_and_their_advice(colab):
    with colab.learner() as learner:
        learner.run("%load_ext lablib")
        assert failure(learner, "import exercises").count("`%lab 2`") == 1
        learner.run("from lablib import *\ncluster = Cluster(2)\nhere = 1")
        assert printed(learner, "%%ranks\nthere = rank()\nthere") == "[rank 0] 0\n[rank 1] 1"
        assert printed(learner, "%%ranks\nthere;") == ""
        assert failure(learner, "there").count("Make %%ranks its first line") == 1
        assert "cluster['here'] = here" in failure(learner, "%%ranks\nhere")
        assert re.fullmatch(r"ValueError: [^\n]*", failure(learner, "Mesh((0,))"))
        assert "line 3" in failure(learner, "%%ranks\nx = 0\n1 / x")
        assert "SyntaxError" in failure(learner, "%%ranks\n1 +")
        stuck = failure(learner, "%%ranks\nimport torch.distributed as dist\nif rank(): dist.barrier()")
        assert stuck.startswith("DeadlockError") and "dist.barrier()" in stuck
        assert "first line" in printed(learner, "# a comment\n%%ranks\n1")

        figure = nbformat.v4.new_code_cell("%%ranks 0\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);")
        learner.run(figure)
        assert "image/png" in figure.outputs[-1].data


def test_every_widget_follows_its_controls(colab):
    with colab.learner() as learner:
        paths = [str(ROOT / "tests"), str(ROOT / "tests/browser")]
        learner.run_all([colab.set_up, f"import sys\nsys.path += {paths}\nimport gallery"])
        names = printed(learner, "print(*gallery.VISITS)").split()
        assert "layout_explorer" in names
        for name in names:
            cell = nbformat.v4.new_code_cell(f"name = {name!r}{VISIT}")
            learner.run(cell)
            controls, line, saved = [output.data for output in cell.outputs if "data" in output][-3:]
            assert "application/vnd.jupyter.widget-view+json" in controls and "text/html" in line
            assert saved["text/plain"] == printed(learner, "print(explorer)")  # it has followed the moves
        learner.run("for make in gallery.STILLS.values(): display(make())")


@pytest.fixture
def classic_page(colab):
    """The classic Notebook: a front end that is not JupyterLab, with the JavaScript of ipywidgets 7."""
    chromium = shutil.which("chromium") or pytest.skip("there is no chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    home = colab.home / "classic"
    home.mkdir()
    cells = "from lablib import widgets", "widgets.layout_explorer()", "widgets.cost_explorer()"
    write_notebook(home / "a.ipynb", *cells)
    token = secrets.token_hex()
    folders = {
        name: str(home / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    }
    command = [
        colab.python,
        *["-m", "notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"],
    ]
    with open(home / "log", "w") as log, api.sync_playwright() as playwright:
        environment = colab.environment | folders | {"JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)
        try:
            process = psutil.Process(server.pid)

            def ports():
                return [each.laddr.port for each in process.net_connections() if each.status == "LISTEN"]

            assert eventually(ports, 2 * PATIENCE), (home / "log").read_text()
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            page.set_default_timeout(4 * PATIENCE * 1000)
            page.route(
                lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), lambda route: route.abort()
            )
            page.goto(f"http://127.0.0.1:{ports()[0]}/notebooks/a.ipynb?token={token}")
            page.wait_for_function(
                "window.Jupyter?.notebook?.kernel?.widget_manager && Jupyter.notebook.kernel.is_connected()"
            )
            # As it starts, the page drops any widget that it shows already. The slow import outlasts that.
            page.evaluate("Jupyter.notebook.execute_cells([0])")
            page.wait_for_function("Jupyter.notebook.get_cell(0).input_prompt_number === 1")
            page.evaluate("Jupyter.notebook.execute_cells([1, 2])")
            yield page
        finally:
            server.terminate()  # it shuts its kernel down
            server.wait(PATIENCE)


def test_outside_jupyterlab_live_controls_have_one_picture_and_no_line(colab, classic_page):
    page = classic_page
    layout, cost = (page.locator(".code_cell .output").nth(index) for index in (1, 2))
    line = "Run the cell for its controls"
    draw = "from lablib import widgets\nprint(widgets.layout_explorer(spec='RS1').picture.png.hex())"
    expected = bytes.fromhex(colab.run(colab.python, "-c", draw))

    layout.locator("select").select_option("RS1")
    assert shows(layout, expected) and line not in layout.inner_text()

    image = layout.locator("img.lablib-image")
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    assert layout.locator(".lablib-spot").first.bounding_box() == pytest.approx(box, abs=1)
    page.mouse.move(box["x"] + box["width"] * 0.1, box["y"] + box["width"] * 0.3)
    assert re.match(r"(?s)ranks 0.*columns 0:3", layout.locator(".lablib-tip:visible").inner_text())
    if folder := os.environ.get("LABLIB_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / "classic.png")

    number = cost.locator("input").first
    number.fill("many")
    number.press("Enter")
    cost.get_by_text("cannot read 'many'").wait_for()

    page.evaluate("Jupyter.notebook.kernel.restart()")
    layout.get_by_text(line).wait_for()
    assert shows(layout, expected)
