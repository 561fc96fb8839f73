"""The user's own task: a model, two iterables of batches and a loss."""

import copy
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from rankone.recipes.common.errors import DataError, RecipeError
from rankone.recipes.common.settings import OwnSettings
from rankone.recipes.data.order import derive_seed, has_drawn_since, seed_generators
from rankone.recipes.tasks.base import DataInfo, Task
from rankone.recipes.tasks.own_code import OwnCode

# Past this, validation data that has no length is taken to be endless.
_MOST_UNSIZED_BATCHES = 10_000
# The most batches, and the most bytes of them, that are held back to be put in a new order.
_MIXED_BATCHES, _MIXED_BYTES = 1024, 2**28


class OwnTask(Task):
    """The generators are seeded before each call of the user's code, from its place in the run."""

    def __init__(self, settings: OwnSettings, code: OwnCode) -> None:
        self.code = code
        self._eval_batches = settings.eval_batches
        train, self._val = self._open("train_data"), self._open("val_data")
        for name, batches in (("train_data", train), ("val_data", self._val)):
            if isinstance(batches, Iterator) and batches is self._open(name):
                raise self.code.mistake(name, "must return a new iterator each time it is called")
        # If so, `train_data` must draw the same numbers, or a split in each would overlap.
        self._may_split = self._draws("val_data")
        self._repeats = (
            self._may_split and isinstance(train, Iterator) and self._draws("train_data")
        )
        train_size = _length(train)
        if settings.epochs and not train_size:
            raise self.code.mistake("train_data", "has no length, so give --steps and not epochs")
        with closing(self.validation()) as batches:
            opening = list(itertools.islice(batches, 2))
        digest = hashlib.sha256(f"{self.code.source()} {train_size}".encode(errors="replace"))
        digest.update(ascii([_outline(tensor) for tensor in tensors_of(opening)]).encode())
        sizes = f", {train_size:,} training batches" if train_size else ""
        self.data = DataInfo(
            description=f"{self.code.name}{sizes}",
            train_size=train_size,
            val_size=min(_length(self._val) or len(opening), self._eval_batches or 2**53),
            fingerprint="+".join([digest.hexdigest(), *self.code.imported_digests]),
            notes=[],
        )

    def build_model(self) -> nn.Module:
        seed_generators(torch.initial_seed())
        model = self.code.call("model")
        if not isinstance(model, nn.Module):
            raise self.code.mistake("model", f"must return a module, not {type(model).__name__}")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise self.code.mistake("model", "returned a module with no trainable parameter")
        _copy_borrowed_memory(model)
        return model

    def training(self, seed: int) -> Generator[Any, None, None]:
        """The run's batches from its first, for ever."""
        batches = self._open("train_data")
        for epoch in itertools.count():
            order = derive_seed(seed, "order", epoch)
            if epoch and isinstance(batches, Iterator):
                batches = self._open("train_data", 0 if self._may_split else order)
            with self.code.blaming("train_data"):
                _reorder(batches, order, epoch)
            one_pass = self._one_pass("train_data", batches, order)
            yield from _mixed(one_pass, order) if epoch and self._repeats else one_pass

    def validation(self) -> Generator[Any, None, None]:
        batches = self._open("val_data") if isinstance(self._val, Iterator) else self._val
        with self.code.blaming("val_data"):
            _reorder(batches, seed=0, epoch=0)
        may_be_endless = not (self._eval_batches or _length(batches))
        with closing(self._one_pass("val_data", batches, seed=0)) as one_pass:
            for number, batch in enumerate(itertools.islice(one_pass, self._eval_batches)):
                if may_be_endless and number == _MOST_UNSIZED_BATCHES:
                    raise self.code.mistake(
                        "val_data", f"has not ended after {number:,} batches; set eval_batches"
                    )
                yield batch

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss = self.code.call("loss", model, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            raise self.code.mistake("loss", f"must return a scalar tensor, not {_described(loss)}")
        return loss.reshape(())

    def metrics(self, model: nn.Module, batch: Any) -> dict[str, float]:
        given = self.code.call("metrics", model, batch) if self.code.has_metrics else {}
        if not isinstance(given, Mapping):
            raise self.code.mistake("metrics", f"must return a dict, not {_described(given)}")
        metrics = {}
        for name, value in given.items():
            try:
                metrics[str(name)] = float(value)
            except (TypeError, ValueError, RuntimeError):
                problem = f"must return numbers, but {name!r} is {_described(value)}"
                raise self.code.mistake("metrics", problem) from None
        # The validation loss already has that name.
        return {"loss_metric" if name == "loss" else name: x for name, x in metrics.items()}

    def _draws(self, name: str) -> bool:
        """Whether it takes random numbers to start, as a split or a shuffle does."""
        batches = self._open(name)
        if isinstance(batches, Generator):
            with self.code.blaming(name), closing(batches):
                next(batches, None)
        return has_drawn_since(0)

    def _open(self, name: str, seed: int = 0) -> Iterable[Any]:
        # One seed for both functions, so that a `random_split` in each makes the same split.
        seed_generators(seed)
        batches = self.code.call(name)
        is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not is_iterable or isinstance(batches, Mapping | str):
            raise self.code.mistake(
                name, f"must return an iterable of batches, not {_described(batches)}"
            )
        result: Iterable[Any] = batches
        return result

    def _one_pass(self, name: str, batches: Iterable[Any], seed: int) -> Generator[Any, None, None]:
        end = object()
        try:
            seed_generators(seed)
            with self.code.blaming(name):
                iterator = iter(batches)
            for number in itertools.count():
                # A generator's body starts only now, and any split in it.
                splits = self._may_split and number == 0 and isinstance(batches, Generator)
                seed_generators(0 if splits else derive_seed(seed, "batch", number))
                with self.code.blaming(name):
                    batch = next(iterator, end)
                if batch is end:
                    break
                yield batch
        except RecipeError as error:
            raise DataError(error) from error.__cause__
        if number == 0:
            raise self.code.mistake(name, "gave no batches")


def _copy_borrowed_memory(model: nn.Module) -> None:
    """It may be a mapped file's, which training must not write to. Tied weights stay tied."""
    sharing: dict[tuple[int, int], list[Tensor]] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and not (storage := tensor.untyped_storage()).resizable():
            sharing.setdefault((storage.data_ptr(), storage.nbytes()), []).append(tensor)
    for tensors in sharing.values():
        if any(each.requires_grad or not isinstance(each, nn.Parameter) for each in tensors):
            copy = tensors[0].untyped_storage().clone()
            for each in tensors:
                view = (each.storage_offset(), each.shape, each.stride())
                each.data = each.new_empty(0).set_(copy, *view)


def _length(batches: Any) -> int:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return 0


def _mixed(batches: Iterator[Any], seed: int) -> Iterator[Any]:
    """A new order, for a pass whose own shuffle had to repeat the first's."""
    order, held, size = random.Random(seed), [], 0
    for batch in batches:
        held.append(mapped(batch, Tensor.clone))  # A generator may reuse its tensors.
        size = max(size, sum(x.numel() * x.element_size() for x in tensors_of(batch)))
        if len(held) > _MIXED_BATCHES or len(held) * size > _MIXED_BYTES:
            yield held.pop(order.randrange(len(held)))
    yield from order.sample(held, len(held))


def _reorder(batches: object, seed: int, epoch: int) -> None:
    """A loader with a generator of its own follows the run's seed too."""
    for part in (batches, getattr(batches, "sampler", None)):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            generator.manual_seed(seed)
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)


def _outline(tensor: Tensor) -> tuple[object, ...]:
    values = tensor.detach().to_dense().flatten()[:4096].tolist()
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    # A float's last bits may depend on the threads that computed it.
    return tuple(tensor.shape), values if is_exact else f"{sum(map(abs, values)):.3g}"


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def mapped(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    """A new nest of the same types, with `function` applied to each tensor."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = mapped(value, function)
        return result
    if isinstance(batch, list | tuple):
        items = [mapped(item, function) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(fields, field.name, mapped(getattr(batch, field.name), function))
        return fields
    return batch


def tensors_of(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    mapped(batch, tensors.append)
    return tensors
