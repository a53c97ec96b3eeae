"""`%%ranks`, in a real kernel."""

import os
import re
import time

import pytest
from jupyter_client.manager import start_new_kernel


class Notebook:
    def __init__(self):
        self.manager, self.client = start_new_kernel(env=os.environ | {"LABLIB_DEVICE": "cpu"})

    def run(self, code, on_message=lambda message: None):
        """What the cell put out: text, displays, updates to displays, and the error if there was one."""
        self.text, self.displays, self.updates, self.error = "", [], [], None

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            self.text += content.get("text", "")
            if kind in ("display_data", "execute_result", "update_display_data"):
                (self.updates if kind == "update_display_data" else self.displays).append(content["data"])
            if kind == "error":
                self.error = content
            on_message(message)

        self.client.execute_interactive(code, output_hook=collect, timeout=120, stop_on_error=False)
        return self.text


@pytest.fixture(scope="module")
def notebook():
    notebook = Notebook()
    notebook.run("%load_ext lablib\nimport lablib, time, torch\nfrom lablib import rank")
    assert "no cluster is running" in notebook.run("%%ranks\n1")
    assert notebook.run("cluster = lablib.Cluster(4)").startswith("4 ranks ready on the CPU")
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel()


def test_a_huge_last_expression_or_display_is_cut(notebook):
    for cell in "'x' * 10**7", "from IPython.display import HTML\ndisplay(HTML('x' * 10**7))":
        text = notebook.run(f"%%ranks 0\n{cell}")
        assert len(text) < 25_000 and "left out" in text and not notebook.displays


def test_output_is_labelled_ordered_and_folded(notebook):
    cell = "%%ranks\nfor i in range(3):\n    time.sleep(0.01 * (3 - rank()))\n    print(i, rank() == 1)"
    lines = [
        f"[{who}] {i} {odd}" for who, odd in [("ranks 0,2-3", False), ("rank 1", True)] for i in range(3)
    ]
    for _ in range(10):
        assert notebook.run(cell).splitlines() == lines


def test_variables_persist_and_cells_can_choose_ranks(notebook):
    assert notebook.run("%%ranks\nmine = rank() * 10\nmine;") == ""
    assert notebook.run("%%ranks 0,2\nmine += 1\nmine") == "[rank 0] 1\n[rank 2] 21\n"
    assert notebook.run("%%ranks 1-2 on cluster\nmine") == "[rank 1] 10\n[rank 2] 21\n"
    assert notebook.run("print(cluster['mine'], 'mine' in globals())") == "[1, 10, 21, 30] False\n"


@pytest.mark.parametrize(
    ("line", "words"), [("4", "0 to 3"), ("2-1", "0 to 3"), ("all", "Try"), ("on rank", "not a")]
)
def test_a_bad_choice_of_ranks_is_explained(notebook, line, words):
    assert words in notebook.run(f"%%ranks {line}\nprint('ran')") and "ran\n" not in notebook.text


def test_the_notebooks_code_follows_and_its_data_does_not(notebook):
    notebook.run("class Box:\n    size = 2\ndef double(n):\n    return Box.size * n\ndata = 5")
    assert notebook.run("%%ranks 3\ndouble(rank()), Box().size") == "[rank 3] (6, 2)\n"
    notebook.run("def double(n):\n    return n / 0")
    notebook.run("%%ranks 3\ndouble(1)")
    assert "return n / 0" in notebook.error["evalue"]
    notebook.run("%%ranks 3\ndef double(n):\n    return 'my own'")
    assert notebook.run("%%ranks 3\ndouble(1)") == "[rank 3] 'my own'\n"
    assert notebook.run("print(cluster['double', 3](1))") == "my own\n"
    notebook.run("%%ranks\ndata")
    assert "cluster['data'] = data" in notebook.error["evalue"]


def test_figures_and_layouts_display_and_fold(notebook):
    notebook.run("%%ranks 0,1\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert notebook.text == "[ranks 0-1]\n" and sum("image/png" in data for data in notebook.displays) == 1
    notebook.run("%%ranks 0\nlablib.Layout(lablib.Mesh(4), 'S0', (8,))")
    assert sum("image/png" in data for data in notebook.displays) == 1
    notebook.run("lablib.Layout(lablib.Mesh(4096), 'S0', (8,))")
    assert list(notebook.displays[0]) == ["text/plain"] and not notebook.text


def test_a_failing_cell_keeps_its_output_and_quotes_its_source(notebook):
    notebook.run("%%ranks\n\nprint('before')\nif rank() == 1:\n    {}['key']")
    assert notebook.text == "[ranks 0-3] before\n" and notebook.error["ename"] == "RankError"
    assert "File \"<cell>\", line 5, in <module>\n    {}['key']" in notebook.error["evalue"]
    assert "crew.py" not in "".join(notebook.error["traceback"])
    notebook.run("%%ranks\nx = (")
    assert "line 2\n    x = (" in notebook.error["evalue"] and "SyntaxError" in notebook.error["evalue"]


def test_a_collective_on_too_few_ranks_says_so(notebook):
    notebook.run("%%ranks 0\ntorch.distributed.barrier()")
    assert notebook.error["ename"] == "DeadlockError"
    assert "cell, line 2: torch.distributed.barrier()" in notebook.error["evalue"]
    assert "needs ranks 1-3, which this cell left out" in notebook.error["evalue"]


def test_a_flood_is_capped_and_keeps_its_end(notebook):
    text = notebook.run("%%ranks 0\nfor i in range(50_000):\n    print('line', i)")
    assert len(text) < 50_000 and re.search(r"[\d,]+ characters left out", text)
    assert text.startswith("[rank 0] line 0\n") and text.endswith("line 49999\n")


def test_progress_bars_subprocesses_and_line_magics(notebook):
    cell = "%%ranks 0\nfor i in range(9_999):\n    print(f'\\r{i}', end='')\nprint()\n"
    cell += "import os\nos.system('echo sh');"
    assert notebook.run(cell) == "[rank 0] 9998\n[rank 0] sh\n"
    assert "Wall time" in notebook.run("%%ranks 0\n%time y = 3")


def test_a_long_cell_shows_progress_and_can_be_interrupted(notebook):
    interrupted = []

    def interrupt_at_first_progress(message):
        if "step 1" in str(message["content"].get("data")) and not interrupted:
            interrupted.append(time.monotonic())
            notebook.manager.interrupt_kernel()

    notebook.run("%%ranks\nkept = 7\nprint('step 1')\ntime.sleep(600)", interrupt_at_first_progress)
    assert any("line 4: time.sleep(600)" in update.get("text/plain", "") for update in notebook.updates)
    assert notebook.displays == [{}] and notebook.updates[-1] == {}  # nothing that nbval would compare
    assert notebook.error["ename"] == "KeyboardInterrupt" and notebook.text == "[ranks 0-3] step 1\n"
    assert notebook.run("%%ranks\nprint(kept)") == "[ranks 0-3] 7\n"


def test_starting_again_after_an_error_ends_the_old_ranks(notebook):
    notebook.run("import psutil\nold = cluster.pids")
    notebook.run("%%ranks\n1 / 0")
    notebook.run("cluster = lablib.Cluster(4)")
    assert notebook.run("print(any(map(psutil.pid_exists, old)))") == "False\n"
