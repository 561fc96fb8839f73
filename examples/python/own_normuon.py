"""NorMuon (Li et al. 2025) as a potential with state, which the optimizer keeps and saves."""

import torch
from torch import nn

import rankone


class MyNorMuon(rankone.potentials.Nuclear):
    """Muon's direction, with each row divided by its own running root mean square."""

    def state_shapes(self, rows, columns):
        return {"mean_square": (max(rows, columns), 1)}

    def direction(self, m, *, state):
        if len(m) < m.shape[1]:
            return self.direction(m.T, state=state).T
        orthogonal = super().direction(m)
        state["mean_square"].lerp_(orthogonal.square().mean(dim=1, keepdim=True), 0.05)
        evened = orthogonal / state["mean_square"].clamp(min=1e-10).sqrt()
        return evened * orthogonal.norm() / evened.norm().clamp(min=1e-30)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
# Muon's momentum of 0.95, with Nesterov's look-ahead, and its shape factor.
optimizer = rankone.LionK(model, MyNorMuon(), 0.02, (0.95**2, 0.95), 0.1, adjust_lr_fn="original")
x = torch.randn(256, 8)
for _ in range(200):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
    loss.backward()
    optimizer.step()
print(loss.item())
