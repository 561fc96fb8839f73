"""A vision transformer that classifies images."""

import dataclasses
import hashlib
import math
from collections.abc import Callable

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.transforms import v2

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import VisionSettings
from rankone.recipes.data.images import Images, load_images
from rankone.recipes.data.order import Indices, subset
from rankone.recipes.tasks.base import Batch, BuiltInTask, DataInfo

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_CENTRE_CROP = 224 / 256
# Where the settings leave the sizes open.
_PATCHES_A_SIDE = 4
_SIZE_FOR_FILES = 32

_Transform = Callable[[torch.Tensor], torch.Tensor]


class VisionTask(BuiltInTask):
    def __init__(self, settings: VisionSettings) -> None:
        self._settings = settings
        images = load_images(settings.data, settings.val_fraction)
        self._classes = images.classes
        if settings.train_samples:
            train = images.train.take(subset(len(images.train), settings.train_samples))
            images = dataclasses.replace(images, train=train)
        self._images = images
        source = images.train.source
        shape = (3, _SIZE_FOR_FILES) if isinstance(source, list) else source.shape[1:]
        self._channels = 3 if settings.rgb else shape[0]
        self._size, self._patch = _image_and_patch_size(settings, max(shape[1:]))
        self._train_view, self._val_view = _views(self._size, settings.augment)
        self._mixers = [
            mixer(alpha=alpha, num_classes=self._classes)
            for mixer, alpha in ((v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix))
            if alpha
        ]
        self.label_smoothing = settings.label_smoothing
        digests = images.train.digest() + images.val.digest()
        self.data = DataInfo(
            description=f"{images.name}, {len(images.train):,} training images "
            f"in {self._classes} classes",
            train_size=len(images.train),
            val_size=len(images.val),
            fingerprint=hashlib.sha256(digests.encode()).hexdigest(),
            notes=images.notes,
        )

    def build_model(self) -> nn.Module:
        settings = self._settings
        return VisionTransformer(
            img_size=self._size,
            patch_size=self._patch,
            in_chans=self._channels,
            num_classes=self._classes,
            embed_dim=settings.width,
            depth=settings.layers,
            num_heads=settings.heads,
            # timm truncates width × ratio, so aim at the middle of the wanted integer.
            mlp_ratio=(settings.ffn_width + 0.5) / settings.width,
            drop_path_rate=settings.drop_path,
        )

    def train_batch(self, indices: Indices) -> Batch:
        pixels, labels = self._batch(self._images.train, indices, self._train_view)
        if self._mixers:
            pixels, labels = v2.RandomChoice(self._mixers)(pixels, labels)
        return pixels, labels

    def val_batch(self, indices: Indices) -> Batch:
        return self._batch(self._images.val, indices, self._val_view)

    def _batch(self, images: Images, indices: Indices, view: _Transform) -> Batch:
        pixels = torch.stack([view(images.read(index)) for index in indices.tolist()]) / 255
        mean, std = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD]).view(2, 3, 1, 1)
        if self._channels == 1:
            mean, std = mean.mean(), std.mean()
        return (pixels - mean) / std, images.labels[indices]


def _image_and_patch_size(settings: VisionSettings, natural_size: int) -> tuple[int, int]:
    wanted = settings.image_size or natural_size
    patch = settings.patch_size or math.ceil(wanted / _PATCHES_A_SIDE)
    size = math.ceil(wanted / patch) * patch
    if settings.image_size and size != wanted:
        raise RecipeError(f"image_size ({wanted}) must be a multiple of patch_size ({patch})")
    return size, patch


def _views(size: int, augment: bool) -> tuple[_Transform, _Transform]:
    """How a training and a validation image become `size` pixels square."""
    if augment:
        return (
            v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]),
            v2.Compose([v2.Resize(round(size / _CENTRE_CROP)), v2.CenterCrop(size)]),
        )
    fit = _Fit(size)
    return fit, fit


class _Fit:
    def __init__(self, size: int) -> None:
        self._shape = (size, size)
        self._resize: _Transform = v2.Compose([v2.Resize(size), v2.CenterCrop(size)])

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        # Even doing nothing, the transforms would cost more than a small model's step.
        return image if image.shape[1:] == self._shape else self._resize(image)
