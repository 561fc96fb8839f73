"""Decides how much of the model each contender can afford, and times them in turns."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rankone._tools.errors import with_type
from rankone._tools.output import progress

from .contenders import Contender
from .trial import Arena, Trial
from .workloads import STEPS

_SAMPLES = (2, 15)


@dataclass
class Race:
    arena: Arena
    budget: float
    repeats: int | None
    trials: dict[Contender, Trial] = field(default_factory=dict)
    failures: dict[Contender, str] = field(default_factory=dict)

    def run(self, contenders: Sequence[Contender]) -> None:
        workloads: dict[Contender, list[int]] = {}
        for contender in contenders:
            progress(f"probing {contender.step}: {contender.name}")
            with self._surviving(contender):
                workloads[contender] = self._probe(contender)
        for contender in workloads:
            # rankone and the plain equations of a step always meet on the same matrices.
            rivals = [c for c in workloads if c.step == contender.step and c.package is None]
            positions = min((workloads[c] for c in [contender, *rivals]), key=len)
            if positions != self.trials[contender].positions:
                progress(f"checking {contender.step}: {contender.name}")
                with self._surviving(contender):
                    self.trials[contender] = Trial(contender, self.arena, positions)
        self._take_turns()

    @contextlib.contextmanager
    def _surviving(self, contender: Contender) -> Iterator[None]:
        """A peer that fails is reported, and the others go on."""
        try:
            yield
        except Exception as error:
            if contender.package is None:
                raise
            self.trials.pop(contender, None)
            self.failures[contender] = f"failed: {with_type(error)}"

    def _probe(self, contender: Contender) -> list[int]:
        """Times the cheapest matrix, and returns the positions of those that fit the budget."""
        step, arena = contender.step, self.arena
        layer = sorted(
            range(len(arena.model.layer)), key=lambda i: STEPS[step].cost(arena.shapes[i])
        )
        trial = self.trials[contender] = Trial(contender, arena, layer[:1])
        # An accelerator's first step also loads, tunes or compiles kernels, so it says nothing.
        is_typical = arena.device.type == "cpu" and arena.denormal is None
        if is_typical and trial.untimed_seconds > self.budget / 4:
            trial.samples.append(trial.untimed_seconds)  # Too slow for a warm-up to matter.
            return layer[:1]
        seconds = trial.time_step()
        if seconds < self.budget / 50:
            seconds = min(seconds, trial.time_step())
        whole_model = seconds / arena.share_of_work(step, layer[:1])
        if whole_model <= self.budget:
            return list(range(len(arena.shapes)))
        if seconds > self.budget / 8:
            trial.samples.append(seconds)  # Too slow to repeat.
            return layer[:1]
        while len(layer) > 1 and whole_model * arena.share_of_work(step, layer) > self.budget / 4:
            layer.pop()
        return layer

    def _sample_count(self, trial: Trial) -> int:
        if trial.samples:
            return 0
        seconds = trial.untimed_seconds
        if self.arena.device.type != "cpu":
            seconds = trial.time_step()
        affordable = int(self.budget / (8 if trial.is_partial else 2) / seconds)
        return self.repeats or min(max(affordable, _SAMPLES[0]), _SAMPLES[1])

    def _take_turns(self) -> None:
        turns = [(trial, self._sample_count(trial)) for trial in self.trials.values()]
        rounds = max(count for _, count in turns)
        progress(f"timing {len(turns)} contenders in {rounds} rounds")
        for index in range(rounds):
            # The order rotates, and a slow contender's few turns are spread over all the rounds.
            first = index % len(turns)
            for trial, count in turns[first:] + turns[:first]:
                if (index + 1) * count // rounds > index * count // rounds:
                    trial.samples.append(trial.time_step())
