"""When a search gives up on a run."""

from dataclasses import dataclass

from rankone.recipes.training.run_folder import Record

# Of all that the rival's loss fell by. It spares a run that is only as slow as noise makes it.
_MARGIN = 0.05


@dataclass(frozen=True)
class Cutoff:
    step: int
    loss: float

    @staticmethod
    def behind(rival: list[Record]) -> "Cutoff | None":
        """Halfway through, a run is hopeless if it is clearly worse than its rival at a quarter."""
        curve = {record["step"]: _loss(record) for record in rival if "val_loss" in record}
        last = max(curve)
        halfway = min(step for step in curve if 2 * step >= last)
        quarter = max(step for step in curve if 2 * step <= halfway)
        loss = max(curve[quarter], curve[halfway]) + _MARGIN * abs(curve[0] - curve[last])
        return Cutoff(halfway, loss) if halfway < last else None

    def drops(self, record: Record) -> bool:
        return record["step"] == self.step and _loss(record) > self.loss


def _loss(record: Record) -> float:
    return float(record["tuning_loss" if "tuning_loss" in record else "val_loss"])
