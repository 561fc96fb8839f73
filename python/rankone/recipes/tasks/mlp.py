"""A bias-free perceptron on synthetic classes: the test bed for ROBN's basis variation."""

import hashlib
import itertools

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.preprocessing import RobustScaler
from torch import nn

from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import PerceptronSettings
from rankone.recipes.data.order import Indices, hold_out
from rankone.recipes.tasks.base import Batch, BuiltInTask, DataInfo


class PerceptronTask(BuiltInTask):
    def __init__(self, settings: PerceptronSettings) -> None:
        self._settings = settings
        try:
            features, labels = make_classification(
                n_samples=settings.samples,
                n_features=settings.features,
                n_informative=settings.informative,
                n_classes=settings.classes,
                random_state=0,
            )
        except ValueError as error:
            raise RecipeError(
                f"features={settings.features}, informative={settings.informative} and "
                f"classes={settings.classes} do not fit together: {first_line(error)}"
            ) from error
        features = features.astype(np.float32)
        self._train, self._val = hold_out(settings.samples, settings.val_fraction)
        scaler = RobustScaler(copy=False).fit(features[self._train])
        self._features = torch.from_numpy(scaler.transform(features))
        self._labels = torch.from_numpy(labels).long()
        self.data = DataInfo(
            description=f"make_classification, {settings.samples:,} × {settings.features} "
            f"in {settings.classes} classes",
            train_size=len(self._train),
            val_size=len(self._val),
            # The features' last bits depend on the machine's BLAS; the labels do not.
            fingerprint=hashlib.sha256(labels.tobytes()).hexdigest(),
            notes=[],
        )

    def build_model(self) -> nn.Module:
        settings = self._settings
        model = nn.Sequential()
        sizes = [settings.features, *[settings.width] * settings.layers]
        for inputs, outputs in itertools.pairwise(sizes):
            layer = nn.Linear(inputs, outputs, bias=False)
            # torch's default would shrink the signal ten thousand times over ten layers.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="leaky_relu", a=0.01)
            model.extend([layer, nn.LeakyReLU(0.01)])
        return model.append(nn.Linear(settings.width, settings.classes, bias=False))

    def train_batch(self, indices: Indices) -> Batch:
        return self._rows(self._train[indices])

    def val_batch(self, indices: Indices) -> Batch:
        return self._rows(self._val[indices])

    def _rows(self, rows: Indices) -> Batch:
        return self._features[rows], self._labels[rows]
