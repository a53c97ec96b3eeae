"""An optimiser's settings and state return to the parameters that had them."""

import json

import pytest
import torch
from helpers import randn, seeded
from torch import nn
from torch.testing import assert_close

from lablib import Mesh, load_checkpoint, parallelize, rank, save_checkpoint, split_stages
from lablib.checkpoints import archive

RATES = {"0": 0.125, "1": 0.25, "2": 0.5}


def layers():
    return seeded(lambda: nn.Sequential(*(nn.Linear(2, 2) for _ in RATES)))


def by_layer(model, rates, **options):
    groups = [{"params": list(model[int(name)].parameters()), "lr": lr} for name, lr in rates.items()]
    return torch.optim.AdamW(groups, **options)


def step(optimizer, parameters):
    for i, parameter in enumerate(parameters):
        parameter.grad = randn(*parameter.shape, seed=i).to(parameter.dtype)
    optimizer.step()


def rates_of(optimizer, key="lr"):
    return [float(group[key]) for group in optimizer.param_groups]


@pytest.mark.parametrize("made", ["before the cut", "after it", "with no empty group"])
def test_settings_follow_their_parameters_to_any_stage_and_any_order(two, tmp_path, made):
    def build(sizes, rates):
        model = layers()
        optimizer = by_layer(model, rates)
        stages = split_stages(model, Mesh(pp=2), sizes=sizes)
        if made == "with no empty group":
            rates = {name: lr for name, lr in rates.items() if list(model[int(name)].parameters())}
        if made != "before the cut":
            optimizer = by_layer(model, rates)
        return stages, optimizer, list(rates)

    def run():
        stages, optimizer, _ = build([1, 2], RATES)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step(optimizer, stages.parameters())
        scheduler.step()
        save_checkpoint(tmp_path, stages, optimizer)

        stages, optimizer, names = build([1, 2], dict.fromkeys(RATES, 9))
        load_checkpoint(tmp_path, stages, optimizer)
        assert rates_of(optimizer) == [RATES[name] / 2 for name in names]

        stages, optimizer, names = build([2, 1], dict.fromkeys("210", 9))
        load_checkpoint(tmp_path, stages, optimizer)
        for name, group in zip(names, optimizer.param_groups):
            if list(stages.model[int(name)].parameters()):
                assert (group["lr"], group["initial_lr"]) == (RATES[name] / 2, RATES[name])
                assert optimizer.state[group["params"][0]]["step"] == 1

        optimizer = torch.optim.AdamW(stages.parameters(), lr=9)
        with pytest.raises(ValueError, match="0.weight was saved with lr=0.0625 and 1.weight with lr=0.125"):
            load_checkpoint(tmp_path, stages, optimizer)
        assert rates_of(optimizer) == [9] and not optimizer.state

    two.run(run)
    model = layers()
    optimizer = by_layer(model, dict.fromkeys("120", 9))
    load_checkpoint(tmp_path, model, optimizer)
    assert rates_of(optimizer, "initial_lr") == [0.25, 0.5, 0.125]


def test_tensor_settings_stay_tensors(tmp_path):
    model = layers()
    betas = torch.tensor(0.5), torch.tensor(0.75)
    rates = {name: torch.tensor(lr) for name, lr in RATES.items()}
    save_checkpoint(tmp_path, model, by_layer(model, rates, betas=betas))
    optimizer = by_layer(model, dict.fromkeys(RATES, torch.tensor(9.0)), betas=(torch.tensor(0.0),) * 2)
    load_checkpoint(tmp_path, model, optimizer)
    assert_close([group["lr"] for group in optimizer.param_groups], list(rates.values()))
    assert_close(optimizer.param_groups[0]["betas"], betas)


def test_a_parameter_outside_the_model_is_resumed_too(two, tmp_path):
    def build(lr):
        stages = split_stages(layers(), Mesh(pp=2))
        temperature = nn.Parameter(torch.ones(1))
        return stages, torch.optim.AdamW([{"params": temperature, "lr": lr}, {"params": stages.parameters()}])

    def run():
        stages, optimizer = build(0.5)
        step(optimizer, optimizer.param_groups[rank()]["params"])
        save_checkpoint(tmp_path, stages, optimizer)
        stages, other = build(9)
        load_checkpoint(tmp_path, stages, other)
        assert rates_of(other) == [0.5, 1e-3]
        assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
        assert_close(other.param_groups[0]["params"], optimizer.param_groups[0]["params"])

    two.run(run)
    model = layers()
    with pytest.raises(ValueError, match="parameters outside the model"):
        load_checkpoint(
            tmp_path, model, torch.optim.AdamW([nn.Parameter(torch.ones(1)), *model.parameters()])
        )


def test_state_that_only_a_later_replica_holds_is_saved(two, tmp_path):
    def run():
        model = parallelize(layers(), Mesh(dp=2))
        optimizer = torch.optim.SGD(model[rank()].parameters(), lr=0, momentum=0.9)
        step(optimizer, model.parameters())
        save_checkpoint(tmp_path, model, optimizer)

    two.run(run)
    model = layers()
    optimizer = torch.optim.SGD(model.parameters())
    load_checkpoint(tmp_path, model, optimizer)
    assert_close(optimizer.state[model[1].weight]["momentum_buffer"], randn(2, 2, seed=2))


def test_state_keeps_its_own_dtype_and_plain_numbers_are_state(tmp_path):
    model = layers().bfloat16()
    optimizer = torch.optim.NAdam(model.parameters())
    step(optimizer, model.parameters())
    optimizer.state[model[0].weight] |= {"master": randn(2, 2, dtype=torch.float32), "skipped": 3}
    save_checkpoint(tmp_path, model, optimizer)
    other = torch.optim.NAdam(model.parameters())
    load_checkpoint(tmp_path, model, other)
    assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)

    other = torch.optim.NAdam(model.double().parameters())
    load_checkpoint(tmp_path, model, other)
    assert other.state[model[0].weight]["exp_avg"].dtype == torch.float64
    optimizer.state["steps"] = 5
    with pytest.raises(ValueError, match="'steps' belongs to no parameter"):
        save_checkpoint(tmp_path, model, optimizer)


def rewrite_as_format_1(folder, prefix=""):
    new = json.loads((folder / "checkpoint.json").read_text())["contents"]
    old = {key: new[key] for key in ("data", "files", "streams", "extra")}
    old["tensors"] = {key.replace("/", f"/{prefix}", 1): entry for key, entry in new["tensors"].items()}
    old["groups"] = [group["settings"] for group in new["optimizers"][0]["groups"]]
    manifest = {"version": 1, "sha256": archive._digest(old), "contents": old}
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def test_format_1_gives_a_stage_the_first_ones_settings_only_if_they_start_alike(two, tmp_path):
    def run(rates, save):
        stages = split_stages(layers(), Mesh(pp=2))
        optimizer = torch.optim.AdamW(stages.parameters(), lr=rates[rank()])
        if save:
            return save_checkpoint(tmp_path, stages, optimizer)
        if rank() == 0 and rates[0] != rates[1]:
            load_checkpoint(tmp_path, stages, optimizer)
        else:
            with pytest.warns(UserWarning, match="only the first rank's optimiser settings"):
                load_checkpoint(tmp_path, stages, optimizer)
        return rates_of(optimizer)[0]

    two.run(run, [1, 2], True)
    rewrite_as_format_1(tmp_path)
    assert two.run(run, [8, 9], False) == [1, 9]
    assert two.run(run, [9, 9], False) == [1, 1]


def test_format_1_of_a_wrapped_model_fills_a_wrapped_model(tmp_path):
    model = layers()
    save_checkpoint(tmp_path, model, by_layer(model, RATES))
    rewrite_as_format_1(tmp_path, prefix="_orig_mod.")
    optimizer = by_layer(model, dict.fromkeys(RATES, 9))
    load_checkpoint(tmp_path, torch.compile(model, backend="eager"), optimizer)
    assert rates_of(optimizer) == list(RATES.values())
