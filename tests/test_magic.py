"""`%%ranks`, in a real kernel."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

STARTUP = Path(__file__).parents[1] / "lablib/runtime/startup.py"


class Notebook:
    def __init__(self):
        env = os.environ | {"LABLIB_DEVICE": "cpu", "PYTHONSTARTUP": str(STARTUP)}
        # IPython would save each cell on a thread of its own, with a file open for a moment after the cell ends.
        no_history = ["--HistoryManager.enabled=False"]
        self.manager, self.client = start_new_kernel(env=env, extra_arguments=no_history)

    def run(self, code, on_message=lambda message: None, cell_id=None):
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

        self.client.session.metadata = {"cellId": cell_id} if cell_id else {}  # as JupyterLab sends it
        self.client.execute_interactive(code, output_hook=collect, timeout=120, stop_on_error=False)
        return self.text

    def fail(self, code):
        """The error as the learner sees it, without its colours."""
        self.run(code)
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.error["traceback"]))


@pytest.fixture(scope="module")
def notebook():
    notebook = Notebook()
    notebook.after_a_restart = notebook.run("%%ranks\n1")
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


COMPILES = """
import numba, time
from lablib.kernels.cpu_launch import _compiling
kernel = numba.njit(lambda: 1)
print("before")
if lablib.rank() == 0:
    with _compiling(kernel):
        kernel()
print("after")
"""


def test_a_notebook_shows_that_a_kernel_compiles_and_keeps_no_trace_of_it(notebook):
    """Else nbval would fail it on a machine whose cache of kernels is empty."""
    assert notebook.run(COMPILES) == "before\nafter\n"
    assert "Compiling the <lambda> kernel" in notebook.updates[0]["text/plain"]
    assert notebook.displays == [{}] and notebook.updates[-1] == {}

    assert notebook.run(f"%%ranks{COMPILES}time.sleep(2)") == "[ranks 0-3] before\n[ranks 0-3] after\n"
    assert any("[rank 0] Compiling the" in update.get("text/plain", "") for update in notebook.updates)
    assert notebook.displays == [{}] and notebook.updates[-1] == {}


def test_a_terminal_is_told_that_a_kernel_compiles(clusters, capsys):
    exec(f"import lablib{COMPILES}", {})
    assert capsys.readouterr().err.startswith("Compiling the <lambda> kernel")
    clusters(2).run(exec, f"import lablib{COMPILES}", {})
    assert capsys.readouterr().err.startswith("[rank 0] Compiling the <lambda> kernel")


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
    assert notebook.error["traceback"] == [
        "KeyboardInterrupt: the ranks were interrupted here:",
        "  ranks 0-3: working",
        "      cell, line 4: time.sleep(600)",
        "Their variables are kept, with any changes made so far. You can go on, or run this again.",
    ]
    assert notebook.run("%%ranks\nprint(kept)") == "[ranks 0-3] 7\n"


def mend(notebook, factor):
    notebook.run(f"def scale(x):\n    return {factor} * x")


STEP = "def step(x):\n    return scale(x) + 1"
CLASS = "class Net:\n    def step(self, x):\n        return scale(x) + 1"
WAYS_TO_REACH = {
    "a function of the ranks": ["%%ranks\ndef go(x):\n    return scale(x) + 1"],
    "a function of the notebook": [STEP, "%%ranks\ngo = step"],
    "one of each": [STEP, "%%ranks\ngo = lambda x: step(x)"],
    "a decorated function": [f"@torch.no_grad()\n{STEP}", "%%ranks\ngo = step"],
    "a class of the ranks": [f"%%ranks\n{CLASS.replace('Net', 'Own')}\ngo = Own().step"],
    "a class of the notebook": [CLASS, "%%ranks\ngo = Net().step"],
    "a subclass on the ranks": [CLASS, "%%ranks\nclass Sub(Net): pass\ngo = Sub().step"],
    "an object that was sent": [CLASS, "cluster['go'] = Net().step"],
    "an object that was fetched": [CLASS, "%%ranks\nnet = Net()", "cluster['go'] = cluster['net', 0].step"],
}


@pytest.mark.parametrize("way", WAYS_TO_REACH)
def test_a_mended_function_runs_however_it_is_reached(notebook, way):
    mend(notebook, 2)
    for cell in WAYS_TO_REACH[way]:
        notebook.run(cell)
        assert notebook.error is None
    assert notebook.run("%%ranks\ngo(10)") == "[ranks 0-3] 21\n"
    mend(notebook, 3)
    assert notebook.run("%%ranks 0\ngo(10)") == "[rank 0] 31\n"
    assert notebook.run("%%ranks\ngo(10)") == "[ranks 0-3] 31\n"
    mend(notebook, 4)
    assert (
        notebook.run("import sys\nprint(*cluster.run(lambda: sys.modules['__main__'].go(10)))")
        == "41 41 41 41\n"
    )


def test_fetching_an_object_leaves_its_class_in_the_notebook_alone(notebook):
    mend(notebook, 2)
    notebook.run(f"{CLASS}\ncluster['net'] = Net()\nnet = cluster['net', 0]")
    mend(notebook, 3)
    assert notebook.run("print(net.step(10), type(net) is Net)") == "31 True\n"


def test_constants_methods_and_late_definitions_follow_too(notebook):
    notebook.run("%%ranks\ndef go(x):\n    return Late().apply(x)")
    notebook.run("FACTOR = 2\nclass Late:\n    def apply(self, x):\n        return FACTOR * x")
    assert notebook.run("%%ranks\nlate = Late()\ngo(10)") == "[ranks 0-3] 20\n"
    notebook.run("FACTOR = 3")
    assert notebook.run("%%ranks\ngo(10), late.apply(10)") == "[ranks 0-3] (30, 30)\n"
    notebook.run("Late.apply = lambda self, x: -x")
    assert notebook.run("%%ranks\ngo(10), late.apply(10)") == "[ranks 0-3] (-10, -10)\n"
    notebook.run("%%ranks\ndef go(x):\n    return later(x)")
    notebook.run("later = abs")
    assert notebook.run("%%ranks\ngo(-10)") == "[ranks 0-3] 10\n"


def test_a_rank_s_own_function_outlasts_a_mend(notebook):
    notebook.run("def whose():\n    return 'old'\ndef ask():\n    return whose()")
    notebook.run("%%ranks\nboth = lambda: (whose(), ask())")
    notebook.run("%%ranks 0\ndef whose():\n    return 'own'")
    notebook.run("def whose():\n    return 'new'")
    assert notebook.run("%%ranks\nboth()") == "[rank 0] ('own', 'new')\n[ranks 1-3] ('new', 'new')\n"


def test_a_loop_variable_is_no_mend_and_what_cannot_travel_is_no_stale_result(notebook):
    notebook.run("def turn():\n    return 1")
    notebook.run("%%ranks\ngo = lambda: turn()")
    notebook.run("for turn in range(3): pass")
    assert notebook.run("%%ranks\ngo()") == "[ranks 0-3] 1\n"
    notebook.run("import threading\nlock = threading.Lock()\ndef turn():\n    return lock")
    assert notebook.run("%%ranks\n2") == "[ranks 0-3] 2\n"
    assert "NameError: name 'turn'" in notebook.fail("%%ranks\ngo()")


def test_following_costs_no_job_and_holds_no_tensor(notebook):
    notebook.run(
        "import weakref\nbig = torch.ones(2)\nseen = weakref.ref(big)\ncluster.run(lambda: big.sum());"
    )
    assert notebook.run("del big\nprint(seen())") == "None\n"
    jobs = "print(cluster._crew.ranks[0]._asked)"
    before = int(notebook.run(jobs))
    notebook.run("%%ranks\npass")
    assert int(notebook.run(jobs)) == before + 1


def test_a_missing_name_comes_with_a_next_step(notebook):
    notebook.run("%%ranks 1-2\nshard = rank()")
    shown = notebook.fail("shard + 1")
    assert "'shard' is on ranks 1-2" in shown and "%%ranks" in shown and "cluster['shard', 1]" in shown
    assert "start this one with %%ranks 1,2" in notebook.fail("%%ranks\nshard")
    notebook.run("def early():\n    return never_made")
    for cell in "never_made", "early()", "%%ranks\nnever_made", "%%ranks\nearly()", "cluster.run(early)":
        assert notebook.fail(cell).count("Run All Above") == 1
    assert "run the %%ranks cell that makes it" in notebook.fail("cluster['never_made']")
    notebook.run("%%ranks\ngo = lambda: unsent")
    notebook.run("unsent = 1")
    assert "cluster['unsent'] = unsent" in notebook.fail("%%ranks\ngo()")


@pytest.mark.parametrize("above", ["# a comment", "\n# two\n\n# comments", "import math"])
def test_ranks_below_the_first_line_is_explained(notebook, above):
    text = notebook.run(f"{above}\n%%ranks 0\nprint('body')")
    assert "must be the cell's first line" in text and "body" not in text


def test_ranks_after_a_restart_is_explained(notebook):
    assert "%load_ext lablib" in notebook.after_a_restart and "Run All Above" in notebook.after_a_restart
    code = f"import runpy; print([n for n in runpy.run_path({str(STARTUP)!r}) if n[:2] != '__'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    "cell",
    [
        "lablib.Layout(lablib.Mesh((2, 2)), 'S0S0', (4, 4))",
        "lablib.Schedule(['F0 B0 F1 B1', 'F0 F1 B0 B1'])",
        "%%ranks 0\ntorch.distributed.barrier()",
        "%%ranks\nlablib.Mesh(0)",
    ],
)
def test_a_deliberate_error_looks_live_as_it_is_saved(notebook, cell):
    shown = notebook.fail(cell)
    assert (
        notebook.error["traceback"] == f"{notebook.error['ename']}: {notebook.error['evalue']}".splitlines()
    )
    assert ".py" not in shown


@pytest.mark.parametrize("cell", ["build()", "%%ranks\nbuild()", "for _ in [1]:\n    cluster.run(build)"])
def test_a_short_error_keeps_the_user_s_frames_and_tb_shows_the_rest(notebook, cell):
    notebook.run("def build():\n    return lablib.Layout(lablib.Mesh((2, 2)), 'S0S0', (4, 4))")
    shown = notebook.fail(cell)
    assert "line 2, in build\n    return lablib.Layout(" in shown and cell.split()[-1] in shown
    assert ".py" not in shown and "<string>" not in shown
    assert "sharding/spec.py" in notebook.fail("%tb")


def test_other_errors_are_shown_as_ipython_shows_them(notebook):
    assert "----> 1 1 / 0" in notebook.fail("1 / 0")
    shown = notebook.fail("x = (")
    assert "SyntaxError" in shown and "IPython" not in shown
    assert "----> 2" in notebook.fail("import numpy\nnumpy.random.seed(-1)")  # its last frames are Cython's
    assert "torch/nn/modules/linear.py" in notebook.fail("%%ranks 0\ntorch.nn.Linear(2, 2)(torch.ones(3))")


@pytest.mark.full
def test_a_cell_that_is_run_again_closes_the_clusters_that_it_made(notebook):
    def closed(names):
        return notebook.run(f"print(*('closed' in repr(c) for c in [{names}]))").split()

    notebook.run("a = lablib.Cluster(1)\nb = lablib.Cluster(1)", cell_id="start")
    assert closed("a, b, cluster") == ["False", "False", "False"]
    notebook.run("lablib.Cluster(0)", cell_id="start")  # a refusal costs nothing
    assert closed("a, b") == ["False", "False"]
    notebook.run("c = lablib.Cluster(2)", cell_id="start")
    assert closed("a, b, c, cluster") == ["True", "True", "False", "False"]
    assert "its cell was run again" in notebook.fail("a.run(rank)")
    notebook.run("c.close()")
    assert "Run the cell that started it again" in notebook.fail("%%ranks on c\n1")


@pytest.mark.full
def test_without_ids_a_cell_is_known_by_its_text_and_a_check_s_cluster_closes_none(notebook):
    notebook.run("made = []\nfrom lablib.exercises import cluster_of")
    for _ in range(2):
        notebook.run("made.append(lablib.Cluster(1))")
    for cell in "made.append(lablib.Cluster(1))", "with cluster_of(3): pass":
        notebook.run(cell, cell_id="another")
    assert notebook.run("print(*('closed' in repr(c) for c in made))") == "True False False\n"
    notebook.run("for c in made: c.close()")


def test_starting_again_after_an_error_ends_the_old_ranks(notebook):
    notebook.run("import psutil\nold = cluster.pids")
    notebook.run("%%ranks\n1 / 0")
    notebook.run("cluster = lablib.Cluster(4)")
    assert notebook.run("print(any(map(psutil.pid_exists, old)))") == "False\n"
