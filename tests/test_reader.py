"""The reader of weights gives the block that `Layout.shard` gives, however the files cut the tensor."""

import json
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import save_file

from lablib import Layout, Mesh
from lablib.checkpoints.mapped import MappedTensor
from lablib.checkpoints.reader import open_weights

MESH = Mesh((2, 3))
LAYOUTS = [
    *(Layout(MESH, spec, (12, 4)) for spec in ("RR", "S0S1", "RS10", "S1R+P0")),
    Layout(MESH, "S1R", (12, 4), sizes={0: (7, 0, 5)}),
    Layout(MESH, "S0S1", (12, 4), parts={0: (6, 3, 3), 1: 2}),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
@pytest.mark.parametrize(("dim", "lengths"), [(0, [12]), (0, [5, 1, 6]), (1, [3, 1])])
def test_a_block_is_the_one_that_the_layout_describes(layout, dim, lengths):
    whole = torch.arange(48).view(12, 4)
    mapped = MappedTensor(whole.split(lengths, dim), dim)
    assert mapped.equals(MappedTensor([whole])) and not mapped.equals(MappedTensor([-whole]))
    for rank in range(MESH.size):
        block = mapped.read(layout, rank, dtype=torch.float16)
        torch.testing.assert_close(block, layout.shard(whole, rank).half(), rtol=0, atol=0)
        assert block.untyped_storage().nbytes() == block.nbytes


def test_a_layout_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"not \(4, 12\)"):
        MappedTensor([torch.zeros(4, 12)]).read(LAYOUTS[0], 0)


def test_a_bin_file_is_read_where_there_are_no_safetensors(tmp_path):
    torch.save({"step": torch.tensor(3)}, tmp_path / "pytorch_model.bin")
    assert open_weights(tmp_path).map("step").read() == 3
    save_file({"step": torch.tensor(4)}, tmp_path / "model.safetensors")
    assert open_weights(tmp_path).map("step").read() == 4
    (tmp_path / "model.safetensors").unlink()
    index = {"weight_map": {"step": "pytorch_model.bin"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="damaged"):
        open_weights(tmp_path)


def test_a_file_that_is_kept_open_may_be_replaced(tmp_path):
    save_file({"x": torch.ones(3)}, tmp_path / "model.safetensors")
    save_file({"x": torch.zeros(3)}, tmp_path / "new")
    with ExitStack() as files:
        reader = open_weights(tmp_path, keep_open=files)
        (tmp_path / "new").replace(tmp_path / "model.safetensors")
        assert reader.map("x").read().all()
