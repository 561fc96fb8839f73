import pytest
import torch
from torch import nn

import rankone


class TinyTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(16, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, 16)

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)))


@pytest.fixture
def scope(tmp_path, monkeypatch):
    """The names that an example may take for granted. The model has gradients."""
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = TinyTransformer()
        model(torch.randint(16, (2, 4))).square().mean().backward()
        optimizer = rankone.MuonAdamW(model.parameters())
        yield {"torch": torch, "rankone": rankone, "model": model, "optimizer": optimizer}
