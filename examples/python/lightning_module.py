"""Fits a small network with SNSU under Lightning.

Stop it and run it again, and it resumes from its last checkpoint.
"""

from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankone

EPOCHS = 10


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.head = nn.Linear(64, 8)

    def forward(self, inputs: torch.Tensor) -> Any:
        return self.head(self.body(inputs))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        optimizer: Any = self.trainer.optimizers[0]
        self.log_dict({f"lr/{name}": rate for name, rate in optimizer.rates().items()})

    def configure_optimizers(self) -> Any:
        optimizer = rankone.SNSU.from_adamw(self, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def train(folder: Path, until: int = EPOCHS, **trainer_settings: Any) -> Regression:
    torch.manual_seed(0)
    model, inputs = Regression(), torch.randn(1024, 8)
    trainer = lightning.Trainer(
        max_epochs=until,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(folder, save_last=True)],
        logger=False,
        **trainer_settings,
    )
    last = folder / "last.ckpt"
    batches = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=64)
    trainer.fit(model, batches, ckpt_path=last if last.exists() else None)
    return model


if __name__ == "__main__":
    train(Path("runs/lightning"))
