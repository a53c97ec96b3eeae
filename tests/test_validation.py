"""Validation bites: with a bug planted in a copy of the library, a notebook fails under nbval."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]
# No notebook here displays the changed source, so it is a result that gives each bug away.
BUGS = {
    "a bias added twice": (
        ("layers/linear.py", "y + self.bias.to(y.dtype)", "y + 2 * self.bias.to(y.dtype)"),
        "02_parallel_layers/02_attention_and_the_vocabulary.ipynb",
        "assert torch.allclose(attention(x, my_qkv, my_out)",
    ),
    "a wrong shard order": (
        (
            "comm/mesh.py",
            "for dim in self.dims:  # usually",
            "for dim in self.dims[::-1]:  # usually",
        ),
        "01_sharding_specs/02_meshes_and_specs.ipynb",
        "assert torch.equal(theirs.to_local()",
    ),
    "a wrong cost formula": (
        ("sharding/cost.py", "2 * (n - 1) * nbytes / n", "2 * nbytes"),
        "02_parallel_layers/03_dropout_and_sequence_parallelism.ipynb",
        "mismatch 'stdout'",
    ),
}


def validate(root, notebook):
    options = "-x -q -p no:cacheprovider --color=no --nbval --nbval-current-env --nbval-sanitize-with labs/nbval.cfg"
    command = [sys.executable, "-m", "pytest", *options.split(), f"labs/{notebook}"]
    return subprocess.run(
        command, cwd=root, env=os.environ | {"PYTHONPATH": str(root)}, capture_output=True, text=True
    )


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_a_notebook_that_passes_without_it(tmp_path, bug):
    (file, right, wrong), notebook, words = BUGS[bug]
    for folder in "lablib", "labs":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    assert (clean := validate(tmp_path, notebook)).returncode == 0, clean.stdout

    path = tmp_path / "lablib" / file
    assert path.read_text().count(right) == 1, f"{file} has changed: plant the bug where that code is now"
    path.write_text(path.read_text().replace(right, wrong))
    planted = validate(tmp_path, notebook)
    assert planted.returncode == pytest.ExitCode.TESTS_FAILED and words in planted.stdout, planted.stdout
