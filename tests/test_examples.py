"""The scripts of examples/, under the real torchrun."""

import os
import runpy
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

ROOT = Path(__file__).parents[1]
FINE_TUNE, OWN_POLICY = (str(ROOT / "examples" / name) for name in ("fine_tune_t5.py", "own_policy.py"))
SMOLLM = str(ROOT / "examples/fine_tune_smollm.py")

# torchrun's store would listen on every interface, so it is handed a socket that is bound to loopback.
LAUNCHER = """
import functools, sys
from torch.distributed import run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as static
static.TCPStore = functools.partial(static.TCPStore, master_listen_fd=int(sys.argv.pop(1)))
run.main()
"""


@contextmanager
def torchrun(*arguments):
    env = os.environ | {"LABLIB_DEVICE": "cpu", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", LAUNCHER, listener.fileno(), "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}", *arguments]
        process = psutil.Popen(
            list(map(str, command)), env=env, pass_fds=[listener.fileno()], stdout=subprocess.PIPE, text=True
        )
    with process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()


def test_a_policy_of_ones_own(four, capsys):
    with torchrun(OWN_POLICY) as job:
        assert "every gradient match" in job.stdout.read() and job.wait() == 0
    four.run(lambda: runpy.run_path(OWN_POLICY)["main"]())  # 6 heads and 101 ids do not divide by 4
    assert "over Mesh(tp=4)" in capsys.readouterr().out


@pytest.mark.full
def test_fine_tuning_survives_a_killed_rank_and_ends_where_it_would_have(two, tmp_path):
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=8, d_kv=4, num_heads=2, d_ff=8, num_layers=1, decoder_start_token_id=0)
    T5ForConditionalGeneration(config).save_pretrained(tmp_path / "start")
    AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(tmp_path / "start")
    options, lines = ["--model", str(tmp_path / "start"), "--steps=20", "--save-every=2"], []

    with torchrun("--max-restarts=1", FINE_TUNE, tmp_path / "killed", *options) as job:
        for line in job.stdout:
            if line.startswith("step 3:") and not any(seen.startswith("step 3:") for seen in lines):
                next(child for child in job.children() if child.environ().get("RANK") == "1").kill()
            lines.append(line)
        assert job.wait() == 0
    assert sum(line.startswith("resumed after step") for line in lines) == 1

    two.run(lambda: runpy.run_path(FINE_TUNE)["main"]([str(tmp_path / "calm"), *options]))
    killed, calm, start = (
        load_file(tmp_path / name / "model.safetensors") for name in ("killed/export", "calm/export", "start")
    )
    assert_close(killed, calm, rtol=0, atol=0)
    assert not torch.equal(calm["shared.weight"], start["shared.weight"])


@pytest.mark.full
@pytest.mark.parametrize("dp", [1, 2])
def test_the_real_model_learns_the_task(tmp_path, dp):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    with torchrun(FINE_TUNE, tmp_path, f"--dp={dp}", "--save-every=30") as job:
        assert "exported" in job.stdout.read() and job.wait() == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    answer = model.generate(**tokenizer("Oliver lives in Dublin.", return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(answer[0], skip_special_tokens=True) == "Dublin: Oliver"


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    """With SmolLM2's heads, tied embedding and tokenizer."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 18, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=True, initializer_range=0.3)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return folder


def fine_tune_smollm(*arguments):
    runpy.run_path(SMOLLM)["main"](list(map(str, arguments)))


def assert_trained_as_by_one_process(folder, start, steps, train="self_attn"):
    """The oracle has only plain torch and transformers, and shifts the labels itself."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(start)
    model = AutoModelForCausalLM.from_pretrained(start)
    trained = [weight for name, weight in model.named_parameters() if train in name]
    optimizer = torch.optim.AdamW(trained, lr=3e-4)
    for step in range(1, steps + 1):
        pairs = runpy.run_path(SMOLLM)["examples"](step, 8)
        batch = tokenizer([a + b + tokenizer.eos_token for a, b in pairs], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, (prompt, _) in zip(labels, pairs):
            row[: len(tokenizer.encode(prompt))] = -100
        model.zero_grad()
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
    exported = AutoModelForCausalLM.from_pretrained(folder / "export")
    assert_close(
        exported.state_dict(), model.state_dict(), rtol=0, atol=1e-5
    )  # a step moves a weight by 3e-4


@pytest.mark.full
def test_smollm_resumes_on_another_mesh_and_ends_where_one_process_does(four, tiny_llama, tmp_path, capsys):
    common = [tmp_path, "--model", tiny_llama]
    with torchrun(SMOLLM, *common, "--steps=2", "--tp=2", "--sequence-parallel") as job:
        assert "saved step 2" in job.stdout.read() and job.wait() == 0
    four.run(fine_tune_smollm, *common, "--steps=4", "--pp=2", "--zero=3")
    assert "resumed after step 2" in capsys.readouterr().out
    assert_trained_as_by_one_process(tmp_path, tiny_llama, 4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "train"),
    [
        ("--cp=2 --pp=2 --zero=1", "self_attn"),
        ("--cp=2 --tp=2 --zero=3 --sequence-parallel", "mlp"),
        ("--pp=2 --zero=2 --microbatches=4", "layers"),
        ("--zero=3 --microbatches=2", "self_attn"),
    ],
)
def test_smollm_on_more_meshes(four, tiny_llama, tmp_path, flags, train):
    four.run(
        fine_tune_smollm, tmp_path, "--model", tiny_llama, "--steps=2", f"--train={train}", *flags.split()
    )
    assert_trained_as_by_one_process(tmp_path, tiny_llama, 2, train)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--tp=2", "must divide the 1 rank"),
        ("--pp=0", "--pp must be"),
        ("--microbatches=3", "--rows must be"),
    ],
)
def test_smollm_refuses_flags_that_do_not_fit(tmp_path, capsys, flag, words):
    with pytest.raises(SystemExit):
        fine_tune_smollm(tmp_path, flag)
    assert words in capsys.readouterr().err


@pytest.mark.full
def test_the_real_smollm_learns_the_task(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for flags in ["--steps=5", "--zero=1"], ["--tp=2", "--sequence-parallel"]:
        with torchrun(SMOLLM, tmp_path, *flags) as job:
            assert "exported" in job.stdout.read() and job.wait() == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    answer = model.generate(**tokenizer("I met Oliver in Dublin.", return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(answer[0]) == "I met Oliver in Dublin. Dublin: Oliver<|im_end|>"
