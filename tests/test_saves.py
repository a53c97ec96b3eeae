"""Saves that meet other saves, other people's files, and ranks that disagree."""

import os
import threading
from pathlib import Path

import pytest
import torch
from helpers import seeded, tiny_neox
from torch import nn
from torch.testing import assert_close

from lablib import (
    ColumnParallelLinear,
    Mesh,
    export_pretrained,
    full_state_dict,
    load_checkpoint,
    parallelize,
    rank,
    rules,
    save_checkpoint,
    split_stages,
)
from lablib.checkpoints import archive

DATA = Path(__file__).parent / "data"


def filled(value):
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.weight, value)
    return layer


def mlp(mesh):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)))
    return parallelize(model, mesh, policy={"0": rules.Column(), "1": rules.Row()})


def save_and_load_in_turns(folder, me):
    for step in range(me, 20, 2):
        save_checkpoint(folder, filled(step), extra=step)
        layer = filled(-1)
        step = load_checkpoint(folder, layer)
        assert (layer.weight == step).all()


def test_ranks_and_jobs_take_turns_with_a_whole_model(two, tmp_path):
    two.run(lambda: save_and_load_in_turns(tmp_path, rank()))
    job = threading.Thread(target=save_and_load_in_turns, args=(tmp_path, 0))
    job.start()
    save_and_load_in_turns(tmp_path, 1)
    job.join()
    assert len(os.listdir(tmp_path)) == 2

    def one_rank_saves_and_all_load():
        layer = ColumnParallelLinear(4, 4, Mesh(tp=2)["tp"])
        if rank() == 1:
            save_checkpoint(tmp_path, filled(99), extra=99)
        return load_checkpoint(tmp_path, layer), layer.weight.unique().tolist()

    assert two.run(one_rank_saves_and_all_load) == [(99, [99])] * 2


def test_only_our_own_files_are_replaced(tmp_path):
    manifest = tmp_path / "checkpoint.json"
    for text, words in [
        ('{"version": 1, "sha256": "", "best": 1.5}', "not lablib's"),
        ("[1, 2]", "not lablib's"),
        ("epoch 7", "not lablib's"),
        ('{"version": 3, "contents": {}}', "upgrade lablib"),
    ]:
        manifest.write_text(text)
        with pytest.raises(ValueError, match=words):
            save_checkpoint(tmp_path, filled(0))
        assert manifest.read_text() == text and os.listdir(tmp_path) == ["checkpoint.json"]

    manifest.unlink()
    theirs = tmp_path / archive.new_name() / "texts.csv"
    theirs.parent.mkdir()
    theirs.touch()
    save_checkpoint(tmp_path, filled(0))
    good = manifest.read_bytes()
    for step, damaged in enumerate([good[:99], b"", bytes(99), good.replace(b"sha256", b"sha257"), b"oops"]):
        manifest.write_bytes(damaged)
        save_checkpoint(tmp_path, filled(0), extra=step)
        assert load_checkpoint(tmp_path, filled(0)) == step
    assert theirs.exists()
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [b"oops"]


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_copies_that_differ_are_refused_on_every_rank(two, tmp_path, axis):
    def run():
        model = mlp(Mesh(**{axis: 2}))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        momentum = torch.zeros(4).double()
        optimizer.state[model[2].bias]["momentum_buffer"] = momentum
        save_checkpoint(tmp_path, model, optimizer, extra=1)
        drifting = {"model/2.weight": model[2].weight.data, "optimizer/2.bias/momentum_buffer": momentum}
        if axis == "tp":
            drifting["model/2.running_mean"] = model[2].running_mean
        for key, tensor in drifting.items():
            tensor += rank()
            with pytest.raises(ValueError, match=f"different copies of {key},.*seed.*shard_parameter"):
                save_checkpoint(tmp_path, model, optimizer, extra=2)
            if axis == "tp" and key.startswith("model"):
                with pytest.raises(ValueError, match=f"different copies of {key}"):
                    full_state_dict(model)
            tensor -= rank()

        optimizer.param_groups[0]["lr"] = rank()
        with pytest.raises(ValueError, match="lr=0 for 0.weight.*lr=1"):
            save_checkpoint(tmp_path, model, optimizer, extra=2)
        model.gain = nn.Parameter(torch.ones(1 + rank()))
        with pytest.raises(ValueError, match=r"model/gain has shape \(1,\).*shard_parameter"):
            save_checkpoint(tmp_path, model, extra=2)
        return load_checkpoint(tmp_path, mlp(Mesh(**{axis: 2})))

    assert two.run(run) == [1, 1]


def test_copies_on_two_stages_must_agree(two, tmp_path):
    def stages_that_tie():
        model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        model[1].weight = model[0].weight
        return split_stages(model, Mesh(pp=2))

    def run():
        stages = stages_that_tie()
        save_checkpoint(tmp_path, stages)
        load_checkpoint(tmp_path, stages)
        stages.model[rank()].weight.data += rank()
        with pytest.raises(ValueError, match="model/0.weight, which is tied to model/1.weight"):
            save_checkpoint(tmp_path, stages)

        save_checkpoint(tmp_path, seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))))
        with pytest.raises(ValueError, match="which this model ties"):
            load_checkpoint(tmp_path, stages)

        neox = split_stages(tiny_neox(), Mesh(pp=2))
        neox.model.gain = nn.Parameter(torch.tensor(1.0 + rank()))
        with pytest.raises(ValueError, match="different copies of model/gain"):
            export_pretrained(tmp_path / "export", neox)

    two.run(run)


def test_each_replica_keeps_its_extra_and_its_masks_and_gets_the_first_ones_statistics(two, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return parallelize(nn.Sequential(nn.BatchNorm1d(64), nn.Dropout()), Mesh(dp=2))

    def run():
        model = build(rank())
        model[0].running_mean += 5 + rank()
        save_checkpoint(tmp_path / "one", model, extra=None if rank() else 7)
        save_checkpoint(tmp_path, model, extra={"row": rank()})
        other = build(9)
        assert load_checkpoint(tmp_path / "one", other) == 7
        assert load_checkpoint(tmp_path, other) == {"row": rank()}
        assert (other[0].running_mean == 5).all()
        assert torch.equal(other[1](torch.ones(64)), model[1](torch.ones(64)))

    two.run(run)
    with pytest.warns(UserWarning, match="different values of extra"):
        assert load_checkpoint(tmp_path, nn.Sequential(nn.BatchNorm1d(64))) == {"row": 0}


def test_a_refusal_on_one_rank_reaches_all_and_changes_nothing(two, tmp_path):
    def layers(*widths):
        return nn.Sequential(*(nn.Linear(4, width) for width in widths))

    def run():
        stages = split_stages(layers(4, 4), Mesh(pp=2))
        with pytest.raises(TypeError, match="plain JSON"):
            save_checkpoint(tmp_path, stages, extra={1, 2} if rank() else 1)
        optimizer = torch.optim.SGD(stages.parameters())
        if rank():
            optimizer.state[stages.model[1].weight]["rows"] = torch.ones(4)
        with pytest.raises(ValueError, match="'rows' is not one number per weight"):
            save_checkpoint(tmp_path, stages, optimizer)

        before = full_state_dict(stages)
        for other in layers(4, 5), layers(4, 4, 4):
            save_checkpoint(tmp_path, other)
            with pytest.raises(ValueError, match="another model's"):
                load_checkpoint(tmp_path, stages)
        assert_close(full_state_dict(stages), before)

    two.run(run)


class Counter(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def get_extra_state(self):
        return self.seen.clone() if isinstance(self.seen, torch.Tensor) else self.seen

    def set_extra_state(self, seen):
        self.seen = seen


def test_extra_state_comes_back(two, tmp_path):
    def run():
        stages = split_stages(nn.Sequential(Counter({"rows": 3}), Counter(torch.arange(3))), Mesh(pp=2))
        assert full_state_dict(stages)["0._extra_state"] == {"rows": 3}
        save_checkpoint(tmp_path, stages)

    two.run(run)
    blank = nn.Sequential(Counter(None), Counter(torch.zeros(0)))
    load_checkpoint(tmp_path, blank)
    assert blank[0].seen == {"rows": 3} and blank[1].seen.tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="_extra_state is a dict that a checkpoint cannot hold"):
        save_checkpoint(tmp_path, Counter({1: 2}))


def test_a_model_without_values_is_refused(tmp_path):
    save_checkpoint(tmp_path, filled(1))
    for call in save_checkpoint, load_checkpoint:
        with pytest.raises(ValueError, match="meta device"):
            call(tmp_path, filled(1).to("meta"))


def test_torchs_wrappers_are_seen_through_and_its_sharding_is_refused(two, tmp_path):
    def run():
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        wrapped = torch.compile(nn.parallel.DistributedDataParallel(filled(3)), backend="eager")
        save_checkpoint(tmp_path, wrapped)
        plain = filled(0)
        load_checkpoint(tmp_path, plain)
        assert (plain.weight == 3).all()
        load_checkpoint(tmp_path, wrapped)

        zero = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.AdamW)
        sharded = fully_shard(filled(0), mesh=Mesh(dp=2).to_device_mesh())
        for call in save_checkpoint, load_checkpoint:
            with pytest.raises(ValueError, match="keeps its state in another optimiser"):
                call(tmp_path, plain, zero)
            with pytest.raises(ValueError, match="torch.distributed.checkpoint"):
                call(tmp_path, sharded)

    two.run(run)


def test_a_checkpoint_of_format_2_still_opens():
    """From two stages, with rates 0.25 and 0.5, weights of 1 and 2, and their own extra. Never regenerate it."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), Counter(None))
    optimizer = torch.optim.SGD([{"params": model[1].weight}, {"params": model[0].weight}])
    with pytest.warns(UserWarning, match="different values of extra"):
        assert load_checkpoint(DATA / "checkpoint-v2", model, optimizer) == {"stage": 0}
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]
    assert [weight.item() for weight in model.parameters()] == [1, 2]
    assert [optimizer.state[weight]["momentum_buffer"].item() for weight in model.parameters()] == [3, 4]
    assert model[2].seen == {"rows": 5}
