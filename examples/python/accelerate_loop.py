"""Fits a small network with ROBN in an Accelerate loop.

Stop it and run it again, and it resumes from its last checkpoint.
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import rankone

STEPS = 200


def train(folder: Path, until: int = STEPS) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)
    )
    optimizer = rankone.ROBN.from_adamw(model, lr=3e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=STEPS)

    accelerator = Accelerator()
    model, optimizer, prepared_scheduler = accelerator.prepare(model, optimizer, scheduler)
    if any(folder.glob("optimizer*")):
        accelerator.load_state(str(folder))

    while scheduler.last_epoch < until:
        inputs = torch.randn(64, 8).to(accelerator.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        prepared_scheduler.step()
        optimizer.zero_grad()
        if scheduler.last_epoch % 50 == 0:
            accelerator.print(f"step {scheduler.last_epoch}: loss {loss.item():.4f}")
            accelerator.save_state(str(folder))
    return model


if __name__ == "__main__":
    train(Path("runs/accelerate"))
