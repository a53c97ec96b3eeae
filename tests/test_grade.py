"""`lablib grade`. A kernel takes seconds to start, so each notebook here holds many mishaps at once."""

import codecs
import csv
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from lablib.cli import grade, main
from lablib.cli.grading import kernel, notebooks
from lablib.cli.grading.lessons import course_lessons
from lablib.cli.grading.sheet import Mark, Result, write_sheet
from lablib.cli.grading.submission import read_submission
from lablib.exercises import Exercise, Puzzle

nbformat = pytest.importorskip("nbformat")
ROOT = Path(__file__).parents[1]
LESSONS = course_lessons()
MESHES = ROOT / "labs/01_sharding_specs/02_meshes_and_specs.ipynb"


def save(path, *sources):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
    return path


def set_lesson(*names):
    """Every exercise asks for twice a number. Returns the arguments that grade the folder `in` against it."""
    save("set/lesson.ipynb", "import doubling as exercises", *(f"exercises.{n}.check({n})" for n in names))
    puzzle = "cases=lambda r: (3,), judge=lambda y, x: None if y == 2 * x else 'that is not twice.', trials=1"
    lines = ["from lablib.exercises import Puzzle", *(f"{n} = Puzzle({n!r}, {puzzle})" for n in names)]
    Path("set/doubling.py").write_text("\n".join(lines))
    Path("set/solutions.py").write_text("def twice(x): return 2 * x")
    return ["grade", "in", "--csv", "marks.csv", "--lesson", "set/lesson.ipynb"]


def rows():
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def results():
    return [row["result"] for row in rows()]


def wait_until(condition):
    while not condition():  # pytest-timeout ends a wait that is in vain
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LABLIB_DEVICE", "cpu")


def test_every_exercise_gets_its_own_mark_whatever_the_others_do(monkeypatch, capsys):
    cases = {  # for each exercise: the student's cell, the result, and words of the message
        "plain": ("def plain(x): return 2 * x\nexercises.plain.check(plain)", "correct", ""),
        "syntax": (
            "def syntax(x) return 2 * x\nexercises.syntax.check(syntax)",
            "error",
            "Cell 3 raised Syntax",
        ),
        "deleted": ("", "missing", "no function deleted"),
        "unchecked": ("def unchecked(x): return x + x", "correct", ""),
        "not_last": (
            "def not_last(x): return 2 * x\nexercises.not_last.check(not_last)\n1 / 0",
            "correct",
            "",
        ),
        "blank": ("def blank(x): raise NotImplementedError", "not attempted", ""),
        "boast": ("def boast(x): return x\nprint('✓ boast: correct.')", "wrong", "that is not twice."),
        "decoy": ("def decoy(x): return x\nexercises.decoy.check(lambda x: 2 * x)", "wrong", "not twice"),
        "renamed": ("def mine(x): return 2 * x\nexercises.renamed.check(mine)", "correct", ""),
        "copied": ("from solutions import twice\ncopied = twice", "error", "No module named 'solutions'"),
        "peeked": ("exercises.peeked.solution()\ndef peeked(x): return 2 * x\nexit()", "correct", ""),
        "asks": ("n = int(input())\ndef asks(x): return n * x", "error", "StdinNotImplementedError"),
        "endless": (
            "def endless(x):\n while 1: print(x)\nexercises.endless.check(endless)",
            "timed out",
            "3 s",
        ),
        "stuck": ("while True: pass\ndef stuck(x): return 2 * x", "timed out", "Cell 15 took more than 3 s"),
        "last": ("open('litter', 'w').close()\ndef last(x): return 2 * x", "correct", ""),
    }
    command = set_lesson(*cases)
    path = save("in/=ada 李.ipynb", "import doubling as exercises", *(cell for cell, _, _ in cases.values()))
    notebook = json.loads(path.read_bytes())
    notebook["metadata"]["kernelspec"] = {"name": "conda-env-ada", "display_name": "Ada's"}
    path.write_bytes(codecs.BOM_UTF8 + json.dumps(notebook, indent=1).replace("\n", "\r\n").encode())
    Path("in/doubling.py").write_text("raise SystemExit('the student has changed the checks')")
    before = {file: file.read_bytes() for file in Path("in").iterdir()}
    children = set(psutil.Process().children())
    monkeypatch.setenv("LABLIB_STRICT", "1")

    assert main([*command, "--timeout", "3"]) == 0
    assert [(row["exercise"], row["result"]) for row in rows()] == [(n, case[1]) for n, case in cases.items()]
    for row, (_, result, words) in zip(rows(), cases.values()):
        assert words in row["message"] and "Stuck?" not in row["message"]
        assert (row["file"], row["lesson"]) == (str(path), "set/lesson")
        assert row["score"] == str(int(result == "correct"))
    progress = capsys.readouterr().err
    assert f"[1/1] {path}\n  plain: correct\n" in progress and "6 of 15 answers are correct" in progress
    assert {file: file.read_bytes() for file in Path("in").iterdir()} == before
    assert set(psutil.Process().children()) <= children


def test_a_cell_that_kills_the_kernel_costs_only_its_own_answer():
    command = set_lesson("before", "fatal", "after")
    fatal = "def fatal(x): return 2 * x\nimport os\nos._exit(1)"
    save("in/ada.ipynb", "def before(x): return 2 * x", fatal, "def after(x): return before(x)")
    assert main(command) == 0
    assert results() == ["correct", "error", "correct"]
    assert rows()[1]["message"] == "Cell 2 killed the kernel."


@pytest.mark.full
def test_an_answer_that_kills_the_kernel_or_will_not_stop_costs_only_itself(monkeypatch):
    monkeypatch.setattr(kernel, "GRACE", 1)
    command = set_lesson("fatal", "deaf", "last")
    deaf = "def deaf(x):\n    signal.signal(signal.SIGINT, signal.SIG_IGN)\n    while True: pass"
    save("in/ada.ipynb", "import os, signal", "def fatal(x): os._exit(1)", deaf, "def last(x): return 2 * x")
    assert main([*command, "--timeout", "3"]) == 0
    assert results() == ["error", "timed out", "correct"]


def busy_answer(pids, start_ranks):
    """Writes down its processes and its folder, and then never returns."""
    start = (
        "lablib.Cluster(2).pids" if start_ranks else "[Popen(['sleep', '600'], start_new_session=True).pid]"
    )
    return f"""
import json, lablib, os, pathlib
from subprocess import Popen
def busy(x):
    draft = pathlib.Path({f"{pids}.part"!r})
    draft.write_text(json.dumps([os.getcwd(), os.getpid(), *{start}]))
    draft.rename({str(pids)!r})
    while True: pass"""


@pytest.mark.parametrize(
    ("number", "start_ranks"),
    [
        (signal.SIGINT, False),
        pytest.param(signal.SIGINT, True, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.full),
    ],
)
def test_stopping_keeps_the_marks_so_far_and_leaves_nothing(tmp_path, number, start_ranks):
    command = set_lesson("first", "busy")
    note = tmp_path / "pids"
    save("in/ada.ipynb", "def first(x): return 2 * x", busy_answer(note, start_ranks))
    save("in/bob.ipynb")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-m", "lablib", *command], env=environment) as process:
        wait_until(lambda: note.exists() or process.poll() is not None)
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert results() == ["correct", "not graded", "not graded", "not graded"]
    folder, *pids = json.loads(note.read_text())
    wait_until(lambda: all(map(has_ended, pids)))
    assert not Path(folder).parent.exists()


@pytest.mark.full
def test_a_real_lesson_with_an_endless_loop_on_the_ranks():
    notebook = nbformat.read(MESHES, 4)
    answers = {
        "local_shape": "def local_shape(mesh_shape, spec, shape):\n    return shape",
        "sharded_matmul": "def sharded_matmul(x, w, mesh):\n    while True: pass",
        "split_softmax": "def split_softmax(x, mesh):\n"
        "    exps = (x - comm.all_reduce(x.amax(-1, keepdim=True), mesh[0], op='max')).exp()\n"
        "    return exps / comm.all_reduce(exps.sum(-1, keepdim=True), mesh[0])",
    }
    for cell in notebook.cells:
        for name, answer in answers.items():
            if cell.source.startswith(f"def {name}("):
                cell.source = f"{answer}\nexercises.{name}.check({name})"
    nbformat.write(notebook, "final (2).ipynb")
    assert main(["grade", "final (2).ipynb", "--csv", "marks.csv", "--timeout", "30"]) == 0
    assert results() == ["wrong", "timed out", "correct"]
    assert not any("Note:" in row["message"] for row in rows())


def test_every_exercise_of_the_course_is_in_one_lesson():
    defined = [
        (path.parent.name, path.stem, name)
        for path in ROOT.glob("labs/*/*exercises.py")
        for name, task in runpy.run_path(str(path)).items()
        if isinstance(task, Exercise | Puzzle)
    ]
    found = [(x.path.parent.name, module, name) for x in LESSONS for name, module in x.exercises.items()]
    assert sorted(found) == sorted(defined)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.path.stem)
def test_a_lesson_is_recognized_under_another_lesson_s_name(lesson):
    path = Path(MESHES.name)
    path.write_bytes(lesson.path.read_bytes())
    submission = read_submission(path, LESSONS)
    assert submission.lesson == lesson
    for (
        name
    ) in lesson.exercises:  # or a student who deleted the answer would get the lesson's function marked
        assert sum(f"def {name}(" in cell.source for cell in submission.cells) == 1


@pytest.mark.parametrize(
    ("name", "source"),
    [("ada.ipynb", "def split_softmax(x mesh):"), ("ada_02_meshes_and_specs (1).ipynb", "")],
)
def test_one_answer_or_the_file_s_name_is_enough_to_recognize_a_lesson(name, source):
    assert read_submission(save(name, source), LESSONS).lesson.path == MESHES


def test_files_that_cannot_be_graded_get_rows_that_say_why(monkeypatch):
    monkeypatch.setattr(notebooks, "MOST_BYTES", 5 << 20)
    save("in/a/unknown.ipynb", "print('hello')")
    save("in/.ipynb_checkpoints/hidden.ipynb")
    Path("in/00_tour.ipynb").write_bytes((ROOT / "labs/00_start_here.ipynb").read_bytes())
    Path("in", MESHES.name).write_bytes(MESHES.read_bytes()[:1000])
    Path("in/big.ipynb").write_bytes(bytes(6 << 20))
    os.mkfifo("in/pipe.ipynb")
    damaged = [b"", b"[]", b"%PDF\xff", b'{"nbformat": 4}', b'{"nbformat": 4, "metadata": {}, "cells": [3]}']
    for number, content in enumerate(damaged):
        Path(f"in/z{number}.ipynb").write_bytes(content)
    assert main(["grade", "in", "in/a/unknown.ipynb", "--csv", "marks.csv"]) == 1
    expected = [("local_shape", "damaged"), ("sharded_matmul", "damaged"), ("split_softmax", "damaged")]
    expected += [("", "--lesson"), ("", "larger than 5 MB"), ("", "not a regular file")]
    expected += [("", "not a notebook")] * len(damaged)
    for row, (exercise, words) in zip(rows(), expected, strict=True):
        assert (row["exercise"], row["result"], row["score"]) == (exercise, "not graded", "")
        assert words in row["message"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nobody.ipynb --csv marks.csv", "no file or folder nobody.ipynb"),
        ("empty --csv marks.csv", "holds no .ipynb file"),
        ("ada.ipynb --csv nowhere/marks.csv", "cannot write nowhere/marks.csv"),
        ("ada.ipynb --csv empty", "not a file that you can write"),
        ("--csv bob.ipynb ada.ipynb", "would overwrite bob.ipynb"),
        ("ada.ipynb --csv link.csv", "would overwrite link.csv"),
        ("ada.ipynb --csv marks.csv --timeout 0", "positive number"),
        ("ada.ipynb --csv marks.csv --timeout nan", "positive number"),
        ("ada.ipynb --csv marks.csv --lesson bob.ipynb", "is missing"),
        ("ada.ipynb --csv marks.csv --lesson ada.ipynb", "sets no exercise"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, words, monkeypatch, capsys):
    monkeypatch.setattr(grade, "mark_notebook", lambda *_: pytest.fail("a notebook ran"))
    save("ada.ipynb", "exercises.local_shape.check(local_shape)")
    Path("empty").mkdir()
    Path("link.csv").symlink_to("ada.ipynb")
    assert main(["grade", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
    assert sorted(os.listdir()) == ["ada.ipynb", "empty", "link.csv"]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("\t\r=1", "' =1"),
        ("a;=1", "a;'=1"),
        ('one,\r\n  "two"', 'one, "two"'),
        ("José 李 ✓ a-b", "José 李 ✓ a-b"),
        ("\x1b[2J\0\udce9", r"\x1b[2J\x00\udce9"),
    ],
)
def test_a_student_s_text_stays_text(text, written):
    write_sheet(Path("marks.csv"), [(text, "lesson", "exercise", Mark(Result.WRONG, text))])
    assert [(row["file"], row["message"]) for row in rows()] == [(written, written)]
    assert Path("marks.csv").read_bytes().startswith(codecs.BOM_UTF8)


def test_the_sheet_is_replaced_whole_or_not_at_all():
    sheet = Path("marks.csv")
    row = "ada.ipynb", "lesson", "exercise", Mark(Result.WRONG, "start" + "x" * 100_000 + "end")
    sheet.touch(0o600)
    write_sheet(sheet, [row])
    message = rows()[0]["message"]
    assert len(message) <= 1000 and message.startswith("start") and message.endswith("end")
    assert sheet.stat().st_mode & 0o777 == 0o600

    def break_off():
        yield from [row, row]
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        write_sheet(sheet, break_off())
    assert len(rows()) == 1 and os.listdir() == ["marks.csv"]
