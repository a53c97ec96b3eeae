"""A notebook whose working folder is not its lab's, in a front end that is not JupyterLab.

The tests are one story in one kernel, and run in order. tests/test_colab.py does the same with Colab's versions.
"""

import re
import shutil
import tomllib

import nbformat
import pytest
from notebooks import ROOT, Stopped, learner_at
from packaging.requirements import Requirement

from lablib.transport.sites import is_cell

LABS = {int(path.name[:2]): path for path in ROOT.glob("labs/0*/")}
# As Colab does before the first cell.
HANDLER = """
def theirs(shell, kind, error, trace, tb_offset=None):
    print("the front end's own advice")
    shell.showtraceback((kind, error, trace))

get_ipython().set_custom_exc((ImportError,), theirs)"""


def printed(learner, source):
    cell = nbformat.v4.new_code_cell(source)
    learner.run(cell)
    return "".join(output.get("text", "") for output in cell.outputs).strip()


def failure(learner, source):
    """What the learner sees of it."""
    with pytest.raises(Stopped) as caught:
        learner.run(source)
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(caught.value.error.traceback))


def home_of(learner, module):
    return printed(learner, f"import os, {module}\nprint(os.path.dirname({module}.__file__))")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace").resolve()


@pytest.fixture(scope="module")
def learner(folder):
    with learner_at(folder / "a.ipynb", LABLIB_DEVICE="cpu") as learner:
        learner.run_all([HANDLER, "%load_ext lablib"])
        yield learner


def test_a_failed_import_says_what_to_do(learner, folder):
    for module in "exercises", "measuring":
        seen = failure(learner, f"import {module}")
        assert seen.count("`%lab 2`") == 1 and str(folder) in seen and LABS[3].name in seen


def test_a_front_end_s_own_handler_keeps_its_errors_and_lablib_explains_the_rest(learner):
    assert "%lab" not in failure(learner, "import nothing_of_the_kind")
    assert learner.seen.count("the front end's own advice") == 1
    assert failure(learner, "unmade").count("No cell has made 'unmade'") == 1
    assert failure(learner, "import lablib\nlablib.Mesh((0,))").count("File ") == 1


@pytest.mark.parametrize("line", ["", "0", "99", "two", "no/such/folder", "~nobody-here", "9" * 300])
def test_a_lab_that_is_none_is_refused_with_those_that_are(learner, line):
    seen = printed(learner, f"%lab {line}")
    assert seen.startswith("UsageError") and f"1 ({LABS[1].name})" in seen


def test_another_lab_replaces_the_last_one_in_the_notebook_and_on_the_ranks(learner):
    learner.run_all(["%lab 1", "import exercises, solutions as mine", "cluster = lablib.Cluster(1)"])
    assert "✓" in printed(learner, "print(exercises.local_shape.check(mine.local_shape))")
    where = "%%ranks\nimport solutions\nprint(exercises.__file__, solutions.__file__)"
    assert printed(learner, where).count(str(LABS[1])) == 2
    learner.run_all(["before = exercises", "%lab 1.3", "assert exercises is before"])

    assert printed(learner, "%lab 2  # the next one") == f"Importing from {LABS[2]}"
    assert "NameError" in failure(learner, "mine")
    assert home_of(learner, "exercises") == str(LABS[2])
    assert printed(learner, where).count(str(LABS[2])) == 2
    assert f"It is from {LABS[2]}" in failure(learner, "exercises.local_shape")
    assert f"no such file in {LABS[2]}" in failure(learner, "import measuring")


@pytest.mark.parametrize(
    "source, shown", [("1;", ""), ("(1) ;  # one\n\n", ""), ("1  # one;", "1"), ("0; ';'", "';'")]
)
def test_a_semicolon_hides_the_last_value(learner, source, shown):
    assert printed(learner, f"%%ranks\n{source}").removeprefix("[rank 0] ") == shown


def test_a_cell_that_colab_runs_again_after_an_edit_closes_its_earlier_cluster(learner):
    session = learner.client.kc.session
    session.metadata = {"colab": {"cell_id": "abc"}}
    learner.run_all(["first = lablib.Cluster(1)", "second = lablib.Cluster(1)"])
    session.metadata = {}
    assert "closed" in printed(learner, "print(first)\nsecond.close()\ncluster.close()")


def test_a_learner_s_own_copy_wins(learner, folder):
    course = folder / "lablib-course"
    shutil.copytree(ROOT / "labs", course, ignore=shutil.ignore_patterns("*.ipynb", "solutions.py"))
    learner.run("%lab 2")
    assert home_of(learner, "exercises") == str(course / LABS[2].name)
    assert "no such file" in failure(learner, "import solutions")

    learner.run_all([f"%cd -q {course / LABS[2].name}", "%lab 1", f"%cd -q {folder}"])
    assert home_of(learner, "exercises") == str(course / LABS[1].name)

    renamed = shutil.copytree(LABS[2], folder / "my lab")
    learner.run("%lab 'my lab'")
    assert home_of(learner, "solutions") == str(renamed)


def test_in_vs_code_the_notebook_s_folder_is_found_unasked(tmp_path):
    own = shutil.copytree(LABS[1], tmp_path.resolve() / "deep/down" / LABS[1].name)
    with learner_at(tmp_path / "a.ipynb") as learner:
        learner.run(f"__vsc_ipynb_file__ = {str(own / 'a.ipynb')!r}")
        assert printed(learner, "%load_ext lablib\nimport exercises") == ""
        assert home_of(learner, "exercises") == str(own)
        assert printed(learner, "%lab 1") == f"Importing from {own}"


def test_colab_has_all_that_the_documented_install_asks_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    there = dict(re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "tests/data/colab-versions.txt").read_text()))
    there["torch"] = "2.11.0"
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["notebook"]):
        assert there[wanted.name] in wanted.specifier, wanted


def test_colabs_cells_are_known_as_cells():
    assert is_cell("/tmp/ipython-input-3-428.py") and not is_cell("/content/my-ipython-input-3.py")
