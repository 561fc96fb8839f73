"""Reads a folder of MNIST-style IDX files. torchvision's reader takes neither gzip nor colour."""

import math
import re
from pathlib import Path

import numpy as np
import torch

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.data.files import open_bytes

# train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte, emnist-digits-test-images-idx3-ubyte, ...
_NAME = re.compile(r"(.*[-_])?(train|t10k|test|val)[-_](images|labels)[-_.]idx\d[-_]ubyte(\.gz)?")
_UNSIGNED_BYTES = b"\0\0\x08"

IdxFiles = dict[tuple[str, str], Path]


def find_idx_files(files: list[Path]) -> IdxFiles:
    """Maps ("train" or "val", "images" or "labels") to its file, in the topmost folder with any."""
    matches = {file: match for file in files if (match := _NAME.fullmatch(file.name.lower()))}
    top = min((len(file.parts) for file in matches), default=0)
    matches = {file: match for file, match in matches.items() if len(file.parts) == top}
    data_sets = list({(file.parent, match[1]): file for file, match in matches.items()}.values())
    if len(data_sets) > 1:
        raise RecipeError(
            f"{data_sets[0]} and {data_sets[1]} are of two data sets; give a folder with one"
        )
    return {
        ("train" if match[2] == "train" else "val", match[3]): file
        for file, match in matches.items()
    }


def read_split(files: IdxFiles, split: str, folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Images as (count, channels, height, width) bytes, and their labels."""
    for kind, rank in (("images", 3), ("labels", 1)):
        if (split, kind) not in files:
            prefix = "train" if split == "train" else "t10k"
            raise RecipeError(f"{folder}: {prefix}-{kind}-idx{rank}-ubyte is missing")
    images_file, labels_file = files[split, "images"], files[split, "labels"]
    images, labels = _read_idx(images_file), _read_idx(labels_file)
    if images.ndim == 3:
        images = images.unsqueeze(-1)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.numel():
        raise RecipeError(f"{images_file}: shape {tuple(images.shape)} is not a stack of images")
    if labels.shape != images.shape[:1]:
        raise RecipeError(
            f"{labels_file}: shape {tuple(labels.shape)} does not label the "
            f"{len(images)} images of {images_file.name}"
        )
    return images.permute(0, 3, 1, 2), labels.long()


def _read_idx(path: Path) -> torch.Tensor:
    with open_bytes(path) as file:
        data = file.read()
    if len(data) < 4 or data[:3] != _UNSIGNED_BYTES or len(data) < 4 + 4 * data[3]:
        raise RecipeError(f"{path}: is not an IDX file of unsigned bytes")
    shape = np.frombuffer(data, dtype=">u4", count=data[3], offset=4).tolist()
    values = np.frombuffer(data, dtype=np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise RecipeError(
            f"{path}: holds {len(values):,} values, but its header gives the shape {tuple(shape)}"
        )
    return torch.from_numpy(values.reshape(shape).copy())
