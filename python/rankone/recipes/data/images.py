"""Labelled images: scikit-learn's digits, an ImageNet-style folder or IDX files."""

import filecmp
import hashlib
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms.v2.functional import pil_to_tensor

from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.data.files import existing, skipped_note, visible_files
from rankone.recipes.data.idx import find_idx_files, read_split
from rankone.recipes.data.order import Indices, hold_out

_EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif")
_TRAINING_FOLDERS = ("train", "training")
_VALIDATION_FOLDERS = ("val", "valid", "validation", "test", "testing")
_SPLIT_WORD = "(?:{})(?:ing)?(?:data|dataset|set|split|images|imgs?|files|dir|folder)?"
_TRAINING_WORD = re.compile(_SPLIT_WORD.format("train"))
_VALIDATION_WORD = re.compile(_SPLIT_WORD.format("val|valid|validation|test|eval|evaluation|dev"))
# What stands for white in the usual ways of filling a 32-bit image.
_WHITE_LEVELS = (1, 255, 65535)


@dataclass(frozen=True)
class Images:
    """Images held in memory as one tensor of bytes, or files read when they are needed."""

    source: torch.Tensor | list[str]
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> torch.Tensor:
        """One image as (channels, height, width) bytes."""
        image = self.source[index]
        return read_image(image) if isinstance(image, str) else image

    def take(self, indices: Indices) -> "Images":
        if isinstance(self.source, list):
            return Images([self.source[index] for index in indices], self.labels[indices])
        return Images(self.source[indices], self.labels[indices])

    def digest(self) -> str:
        """Changes with the pixels in memory, the files' names or the labels."""
        digest = hashlib.sha256(self.labels.numpy().tobytes())
        if isinstance(self.source, list):
            digest.update(ascii([Path(file).name for file in self.source]).encode())
        else:
            digest.update(self.source.numpy().tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class ImageData:
    name: str
    train: Images
    val: Images
    notes: list[str]

    @property
    def classes(self) -> int:
        return int(max(self.train.labels.max(), self.val.labels.max())) + 1


def load_images(path: str | None, val_fraction: float) -> ImageData:
    if path is None:
        return _split("scikit-learn's digits", _digits(), None, val_fraction, [])
    folder = existing(path)
    if not folder.is_dir():
        raise RecipeError(f"{folder}: is a file; give the folder that holds the data set")
    files = visible_files(folder, preferred=_TRAINING_FOLDERS + _VALIDATION_FOLDERS)
    if idx_files := find_idx_files(files):
        train = Images(*read_split(idx_files, "train", folder))
        has_val = any(split == "val" for split, _ in idx_files)
        val = Images(*read_split(idx_files, "val", folder)) if has_val else None
        if val is not None and len(val.read(0)) != len(train.read(0)):
            raise RecipeError(
                f"{idx_files['val', 'images']}: has {len(val.read(0))} channels, but the "
                f"training images have {len(train.read(0))}"
            )
        return _split(path, train, val, val_fraction, [])
    return _load_folder(folder, files, val_fraction)


def read_image(path: str) -> torch.Tensor:
    """Any image as upright RGB, with transparent parts white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        # Pillow would clip wide grey rather than scale it. Only a TIFF file's "I" has 32 bits.
        if image.mode == "F" or (image.mode == "I" and file.format == "TIFF"):
            image = Image.fromarray(_scaled(np.asarray(image, dtype=np.float64)))
        elif image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) // 256).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        pixels: torch.Tensor = pil_to_tensor(image.convert("RGB"))
    except Exception as error:  # Pillow's decoders and EXIF parser raise errors of every kind.
        raise RecipeError(f"{path}: is not a readable image: {first_line(error)}") from error
    return pixels


def _scaled(values: NDArray[np.float64]) -> NDArray[np.uint8]:
    """32-bit values have no fixed scale: take a usual one that they fill, or else their own."""
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite")
    black, top = min(values.min(), 0), values.max()
    usual = (level for level in _WHITE_LEVELS if black == 0 and level / 16 <= top <= level)
    span = next(usual, top) - black or 1
    scaled: NDArray[np.uint8] = np.round((values - black) * (255 / span)).astype(np.uint8)
    return scaled


def _digits() -> Images:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images * (255 / 16)).round().to(torch.uint8)
    return Images(pixels.unsqueeze(1), torch.from_numpy(digits.target).long())


def _load_folder(folder: Path, files: list[Path], val_fraction: float) -> ImageData:
    """Reads `train/CLASS/...` with `val/CLASS/...`, or just `CLASS/...`."""
    images = [file for file in files if file.suffix.lower() in _EXTENSIONS]
    depth = len(folder.parts)
    tops = {file.parts[depth].lower(): file.parts[depth] for file in images}
    train_name, val_name = (
        next((tops[name] for name in names if name in tops), None)
        for names in (_TRAINING_FOLDERS, _VALIDATION_FOLDERS)
    )

    # With no subfolders, `train` is itself a class, beside `bus` and `car`.
    train_split = _by_class(images, folder / train_name) if train_name else {}
    train = train_split or _by_class(images, folder)
    # macOS and other systems spell an accent in different ways.
    classes = list(dict.fromkeys(map(_composed, sorted(set(train.values())))))
    if len(classes) < 2:
        raise RecipeError(
            f"{folder}: needs IDX files, or images in one folder for each of two or more classes "
            f"(CLASS/a.jpg or train/CLASS/a.jpg); found {len(classes)} such folders"
        )
    if not train_split and _are_splits(train, len(folder.parts)):
        raise RecipeError(
            f"{folder}: its folders {classes} look like splits, not classes; "
            "arrange the images as train/CLASS/a.jpg and val/CLASS/a.jpg"
        )
    val = _by_class(images, folder / val_name) if train_split and val_name else {}
    label_of = {name: label for label, name in enumerate(classes)}
    for file, name in val.items():
        if _composed(name) not in label_of:
            raise RecipeError(f"{file}: its class {name!r} has no training images")

    def labelled(members: dict[Path, str]) -> Images:
        labels = torch.tensor([label_of[_composed(name)] for name in members.values()])
        return Images([str(file) for file in members], labels)

    skipped = [file for file in files if file not in train and file not in val]
    notes = skipped_note(skipped, folder, "a copy, or not an image in a class's folder")
    return _split(str(folder), labelled(train), labelled(val) if val else None, val_fraction, notes)


def _are_splits(members: dict[Path, str], depth: int) -> bool:
    """True of `seg_train` and `TestData`, but not of `bullet_train` and `test_tube` among many."""
    subfolders: dict[str, set[str]] = {}
    for file, name in members.items():
        subfolders.setdefault(name, set()).update(file.parts[depth + 1 : -1][:1])

    def named(word: re.Pattern[str]) -> list[str]:
        def words(name: str) -> list[str]:
            return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())

        return [name for name in subfolders if any(map(word.fullmatch, words(name)))]

    return any(
        len(subfolders) <= 3 or len(subfolders[first] & subfolders[second]) > 1
        for first in named(_TRAINING_WORD)
        for second in named(_VALIDATION_WORD)
    )


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _by_class(images: list[Path], root: Path) -> dict[Path, str]:
    """Each image in a subfolder of `root`, with that subfolder's name."""
    depth = len(root.parts)
    members: dict[Path, str] = {}
    spellings: dict[str, Path] = {}
    for file in images:
        if len(file.parts) > depth + 1 and file.parts[:depth] == root.parts:
            # A round trip through another system can leave a copy under the other spelling.
            first = spellings.setdefault(_composed(str(file)), file)
            if first is file or not filecmp.cmp(first, file, shallow=False):
                members[file] = file.parts[depth]
    return members


def _split(
    name: str, train: Images, val: Images | None, val_fraction: float, notes: list[str]
) -> ImageData:
    if val is None:
        if len(train) < 2:
            raise RecipeError(f"{name}: one image is too few to hold any out for validation")
        train, val = map(train.take, hold_out(len(train), val_fraction))
    return ImageData(name, train, val, notes)
