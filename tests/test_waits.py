"""How often a step makes the host wait for its device, counted on the stand-in for GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in
import torch
from helpers import assert_same_grads, tiny_neox, token_ids, twin
from torch import nn
from torch.testing import assert_close

from lablib import (
    Cluster,
    Mesh,
    Pipeline,
    Schedule,
    VocabParallelEmbedding,
    clip_grad_norm_,
    device,
    parallelize,
    shard_batch,
    split_stages,
    vocab_parallel_cross_entropy,
)


def waits_in(step):
    """In its second run: the first also agrees on weights, and opens links."""
    step()
    before = stand_in.waits() + stand_in.uploads()
    step()
    return stand_in.waits() + stand_in.uploads() - before


def padded_batch():
    ids = token_ids(8, 6)
    labels = ids.clone()
    labels[0, 2:] = -100
    return {"input_ids": ids, "labels": labels}


def a_step_under_dp_and_tp():
    mesh, batch = Mesh(dp=2, tp=2), padded_batch()
    for gather_logits in True, False:
        whole = tiny_neox()
        model = parallelize(twin(whole), mesh, gather_logits=gather_logits)

        def step(model=model):
            model.zero_grad()
            model(**shard_batch(batch, mesh)).loss.backward()
            clip_grad_norm_(model, 1e9)

        def whole_step(whole=whole):
            whole.zero_grad()
            whole(**batch).loss.backward()

        of_transformers = waits_in(whole_step)
        assert waits_in(step) <= of_transformers + 1
        assert_same_grads(model, whole, rtol=1e-5, atol=1e-5)

        model.unused = nn.Linear(2, 2, device=device())
        assert waits_in(step) <= of_transformers + 1
        assert model.unused.weight.grad is None


def a_pipeline_step():
    mesh, batch = Mesh(pp=2, tp=2), padded_batch()
    ids, labels = batch["input_ids"], batch["labels"]
    whole = tiny_neox(tie_word_embeddings=True)
    expected = nn.functional.cross_entropy(whole(ids).logits.flatten(0, 1), labels.flatten())
    of_transformers = waits_in(lambda: whole(ids, use_cache=False))

    def loss(logits, target):
        return vocab_parallel_cross_entropy(logits, target, mesh["tp"])

    for microbatches in 2, 8:
        schedule = Schedule.one_f_one_b(2, microbatches)
        stages = split_stages(twin(whole), mesh, schedule=schedule, gather_logits=False)
        pipeline = Pipeline(stages, schedule, loss, reduction="tokens")
        assert_close(pipeline.step(ids, target=labels), expected.item())
        # One for the shapes in each message that arrives, and one for the loss. The last stage counts targets too.
        allowed = microbatches * (1 + of_transformers) + 1 + mesh["pp"].index
        waits = waits_in(lambda pipeline=pipeline: pipeline.step(ids, target=labels))
        assert waits <= allowed, (waits, allowed)


def an_unknown_id_is_still_refused():
    axis = Mesh(tp=4)["tp"]
    table = VocabParallelEmbedding(53, 4, axis, device=device())
    ids = torch.tensor([1, 53], device=device())
    with torch.no_grad(), pytest.raises(IndexError, match="id 53 is outside"):
        table(ids)
    rows = table(ids)
    assert rows.isnan().all(1).tolist() == [False, True]
    with pytest.raises(IndexError, match="id 53 is outside"):
        rows.sum().backward()
    table(ids - 1).sum().backward()  # the error is not raised twice

    logits = torch.zeros(2, 5, device=device(), requires_grad=True)
    with pytest.raises(IndexError, match="id 53 is outside the vocabulary, which runs from 0 to 19"):
        vocab_parallel_cross_entropy(logits, ids, axis).backward()


def unequal_replicas_and_changed_labels_are_still_noticed():
    mesh, batch = Mesh(dp=4), padded_batch()
    model = parallelize(tiny_neox(), mesh)
    by_hand = {name: rows.chunk(4)[mesh["dp"].index] for name, rows in batch.items()}
    with pytest.warns(UserWarning, match="different numbers of targets"):
        model(**by_hand).loss.backward()
    part = shard_batch(batch, mesh)
    part["labels"][:, 1] = -100
    with pytest.raises(ValueError, match="changed after shard_batch"):
        model(**part)


def main():
    with Cluster(4, device="cuda", preload="transformers.models.gpt_neox.modeling_gpt_neox") as cluster:
        cluster.run(a_step_under_dp_and_tp)
        cluster.run(a_pipeline_step)
        cluster.run(an_unknown_id_is_still_refused)
        cluster.run(unequal_replicas_and_changed_labels_are_still_noticed)


def test_a_step_reads_its_values_once_and_its_checks_still_work():
    environment = os.environ | stand_in.environment(4)
    command = [sys.executable, "-c", "import test_waits; test_waits.main()"]
    ran = subprocess.run(command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
