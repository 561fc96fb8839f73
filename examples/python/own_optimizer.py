"""Builds an optimizer from a norm, and trains a small network with it."""

import torch
from torch import nn

import rankone


class RowSum(rankone.potentials.Potential):
    """K(m) is the sum of the rows' 2-norms, so every neuron moves by the same length."""

    def subgradient(self, m):
        return nn.functional.normalize(m, dim=1)

    def dual_norm(self, y):  # optional: the monitor's `constraint`
        return y.norm(dim=1).max()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = rankone.LionK(model, RowSum(), lr=0.02, weight_decay=0.5, adamw={"lr": 0.02})
monitor = rankone.Monitor(optimizer, every=50)
x = torch.randn(256, 8)
for _ in range(200):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
    loss.backward()
    optimizer.step()
print(loss.item(), monitor.records[-1])
