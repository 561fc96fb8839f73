"""Where a run computes: the device, its precision, its clock and its memory."""

import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import rankone
from rankone._tools.devices import choose_device, clock, hardware_name
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import BuiltInSettings, Settings
from rankone.recipes.training.parallel import ALONE, Team

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Machine:
    def __init__(self, settings: Settings, team: Team = ALONE) -> None:
        if team.size > 1 and ":" in settings.device:
            raise RecipeError(
                f"device {settings.device!r} would hold all {team.size} ranks; leave out its number"
            )
        self.team = team
        self._settings = settings
        self.device = choose_device(settings.device)
        self._on_cuda = self.device.type == "cuda"
        self.precision = settings.precision
        if self.precision == "auto":
            # Without bf16 units, as on most CPUs, bf16 is many times slower than fp32.
            native = self._on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            self.precision = "bf16" if native else "fp32"

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Applies the settings that torch keeps for the whole process, for one run."""
        threads = torch.get_num_threads()
        deterministic = torch.are_deterministic_algorithms_enabled()
        if self._settings.threads:
            torch.set_num_threads(self._settings.threads)
        if self._settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self._on_cuda:
            torch.cuda.reset_peak_memory_stats(self.device)
        try:
            yield
        except torch.OutOfMemoryError as error:
            advice = "; smaller batches, with a higher batches_per_step, take less"
            if isinstance(self._settings, BuiltInSettings):
                advice = (
                    f" at {self._settings.samples_per_pass} samples a pass; a lower "
                    "--micro-batch-size keeps the batch and takes less"
                )
            raise RecipeError(f"{self.device} is out of memory{advice}") from error
        finally:
            if self._settings.threads:
                torch.set_num_threads(threads)
            if self._settings.deterministic:
                torch.use_deterministic_algorithms(deterministic)

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, _DTYPES[self.precision], enabled=self.precision != "fp32"
        )

    def clock(self) -> float:
        return clock(self.device)

    def peak_memory(self) -> int:
        """Bytes of the run's tensors on CUDA; elsewhere, of the whole process since it began."""
        if self._on_cuda:
            return torch.cuda.max_memory_allocated(self.device)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def describe(self) -> dict[str, Any]:
        return {
            "device": str(self.device),
            "hardware": hardware_name(self.device),
            "threads": torch.get_num_threads(),
            "parallel": self.team.parallel,
            "ranks": self.team.size,
            "precision": self.precision,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "rankone": rankone.build_info()["version"],
        }
