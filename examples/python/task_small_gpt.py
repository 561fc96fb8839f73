"""A task file: a small GPT, written from scratch, on the bytes of Python's language reference.

rankone compare examples/python/task_small_gpt.py --quick
"""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

CONTEXT, WIDTH, HEADS, LAYERS, BATCH_SIZE = 64, 96, 4, 2, 16

# Topics quote one another, so each paragraph is kept once: validation text must be unseen.
PARAGRAPHS = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
TEXT = torch.tensor(list("\n\n".join(PARAGRAPHS).encode()))
TRAINING, VALIDATION = TEXT[:-16_384], TEXT[-16_384:]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = HEADS
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def model():
    return GPT()


def train_data():
    windows = TRAINING.unfold(0, CONTEXT + 1, 1)
    while True:
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))]
        yield batch[:, :-1], batch[:, 1:]


def val_data():
    windows = VALIDATION.unfold(0, CONTEXT + 1, CONTEXT)
    return [(batch[:, :-1], batch[:, 1:]) for batch in windows.split(BATCH_SIZE)]


def loss(model, batch):
    inputs, targets = batch
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
