"""A torch or transformers that lacks a private part is named as such."""

import subprocess
import sys

import pytest
import transformers

from lablib.transport.transformers_internals import check_transformers


@pytest.mark.parametrize(
    "part", ["_C._current_autograd_node", "distributed.distributed_c10d._get_default_store"]
)
def test_an_unknown_torch_is_refused_at_start_up(part):
    code = f"import torch; del torch.{part}; import lablib"
    last_line = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: lablib does not know this version of torch")
    assert part.rpartition(".")[2] in last_line and "pip install 'torch>=" in last_line


def test_an_unknown_transformers_is_refused_at_first_use(monkeypatch):
    check_transformers.cache_clear()
    monkeypatch.delattr(transformers.PreTrainedModel, "_from_config")
    with pytest.raises(ImportError, match="does not know this version of transformers.*_from_config"):
        check_transformers()
