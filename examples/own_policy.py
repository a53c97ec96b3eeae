"""Split a model of your own with a policy, and check it against the whole model.

torchrun --nproc-per-node 2 examples/own_policy.py
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lablib
from lablib import Policy, rules

VOCABULARY, WIDTH, HEADS = 101, 48, 6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        # The -1 is all that the model must do to be split: it works with however many heads it finds.
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(ids)))


POLICY = Policy({
    "embed": rules.Vocab(),
    "*.qkv": rules.Column(heads=HEADS, parts=3),  # q, k and v are each cut between heads
    "*.out": rules.Row(heads=HEADS),
    "*.up": rules.Column(),
    "*.down": rules.Row(),
    "head": rules.Column(gather_output=True),  # by vocabulary, as the embedding is, so they stay tied
})  # fmt: skip


def main() -> None:
    torch.manual_seed(0)  # the same model and data on every rank; float64, so that a difference is a bug
    mesh, whole = lablib.Mesh(tp=lablib.world_size()), LanguageModel().to(lablib.device(), torch.float64)
    ids = torch.randint(VOCABULARY, (4, 16)).to(lablib.device())

    lablib.register_policy(LanguageModel, POLICY)
    split = lablib.parallelize(copy.deepcopy(whole), mesh)

    found = lablib.verify(split, whole, ids)
    if not found.passed:
        raise SystemExit(f"The split model is not the whole one:\n{found}")
    if lablib.rank() == 0:
        print(POLICY.preview(whole, mesh), "The logits and every gradient match the whole model's.", sep="\n")


if __name__ == "__main__":
    main()
