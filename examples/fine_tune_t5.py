"""Fine-tune T5 over any number of ranks, and carry on from the last checkpoint whenever it is started again.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/fine_tune_t5.py runs/t5

On several hosts, all must see that folder. The finished model is in `runs/t5/export`, for plain transformers.
"""

import argparse
import random
from pathlib import Path

import torch
from transformers import AutoTokenizer

import lablib

NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Martin".split()  # noqa: SIM905
CITIES = "Paris London Berlin Rome Madrid Vienna Boston Chicago Sydney Toronto".split()  # noqa: SIM905


def examples(step: int, rows: int) -> list[tuple[str, str]]:
    """Put your data here. It depends only on the step, so a resumed run sees what it would have seen."""
    draw = random.Random(step).choice
    pairs = [(draw(NAMES), draw(CITIES)) for _ in range(rows)]
    return [(f"{name} lives in {city}.", f"{city}: {name}") for name, city in pairs]


def say(text: str) -> None:
    if lablib.rank() == 0:
        print(text, flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the export")
    parser.add_argument("--model", default="google-t5/t5-small", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument(
        "--dp", type=int, default=1, help="replicas; each is split over its share of the ranks"
    )
    args = parser.parse_args(argv)
    if min(args.save_every, args.dp) < 1 or lablib.world_size() % args.dp:
        parser.error(f"--save-every must be positive, and --dp must divide the {lablib.world_size()} rank(s)")

    torch.manual_seed(0)  # for dropout, whose streams are then saved with the weights
    mesh = lablib.Mesh(dp=args.dp, tp=lablib.world_size() // args.dp)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = lablib.load_sharded(args.model, mesh, gather_logits=False).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    done = 0
    if (args.folder / "checkpoint.json").exists():
        done = lablib.load_checkpoint(args.folder, model, optimizer)["step"]
        say(f"resumed after step {done}")

    for step in range(done + 1, args.steps + 1):
        sources, targets = zip(*examples(step, 8 * args.dp))
        batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        part = lablib.shard_batch(batch.to(lablib.device()), mesh)  # its loss is weighted by its real tokens
        loss = model(**part).loss
        loss.backward()
        lablib.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {lablib.comm.all_reduce(loss.detach(), mesh['dp'], op='mean'):.4f}")
        if step % args.save_every == 0 or step == args.steps:
            lablib.save_checkpoint(args.folder, model, optimizer, extra={"step": step})
            say(f"saved step {step}")

    lablib.export_pretrained(args.folder / "export", model)
    say(f"exported to {args.folder / 'export'}")


if __name__ == "__main__":
    main()
