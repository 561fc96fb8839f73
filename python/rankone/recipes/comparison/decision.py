"""What a comparison comes to: which optimizer to use, how to build it, and how sure that is."""

import itertools
import statistics
from typing import Any

from rankone.recipes.training.run_folder import Record


def ranked(results: Record) -> list[Record]:
    """Best mean validation loss first, after all that never diverged at their chosen rate."""

    def key(entry: Record) -> tuple[int, float]:
        loss = entry["val_loss"]["mean"] if "val_loss" in entry else float("inf")
        return (entry["diverged_seeds"] if entry["runs"] else results["seeds"], loss)

    return sorted(results["optimizers"], key=key)


def decide(results: Record) -> Record | None:
    """None if nothing trained. The baseline is the best of the AdamWs, if there is one."""
    entries = [entry for entry in ranked(results) if "val_loss" in entry]
    if not entries:
        return None
    best, *others = entries
    baseline = next((e for e in entries if e["optimizer"].lower().split(":")[0] == "adamw"), None)
    has_target = baseline is not None and _has_learnt(baseline)
    rivals = others[:1] + [entry for entry in others[1:] if entry is baseline]
    return {
        "optimizer": best["optimizer"],
        "python": best["python"],
        "leads": [_lead(best, rival) for rival in rivals],
        "baseline": baseline and baseline["optimizer"],
        "to_baseline": {
            entry["optimizer"]: _cost_to_reach(entry, baseline["val_loss"]["mean"])
            for entry in entries
            if baseline and has_target
        },
    }


def _finished(entry: Record) -> list[Record]:
    return [run for run in entry["runs"] if run["status"] == "finished"]


def mean_curve(entry: Record, name: str) -> list[float]:
    curves = (run["curve"][name] for run in _finished(entry))
    return [statistics.fmean(values) for values in zip(*curves, strict=False)]


def _has_learnt(entry: Record) -> bool:
    losses = mean_curve(entry, "val_loss")
    return losses[-1] < losses[0]


def _lead(best: Record, rival: Record) -> Record:
    """Beyond the spread: wider than both deviations together, with no seed out of order."""
    ours, theirs = best["val_loss"], rival["val_loss"]
    gap, is_beyond = theirs["mean"] - ours["mean"], None
    if ours["std"] is not None and theirs["std"] is not None:
        worst = max(run["val_loss"] for run in _finished(best))
        is_apart = all(worst < run["val_loss"] for run in _finished(rival))
        is_beyond = is_apart and gap > ours["std"] + theirs["std"]
    return {"over": rival["optimizer"], "gap": gap, "beyond_spread": is_beyond}


def _cost_to_reach(entry: Record, target: float) -> Record | None:
    """Where the seeds' mean curve first gets down to `target`, between two evaluations."""
    curves = (mean_curve(entry, name) for name in ("val_loss", "step", "seconds"))
    points = list(zip(*curves, strict=True))
    for before, after in itertools.pairwise(points):
        if before[0] <= target:
            return {"steps": before[1], "seconds": before[2]}
        if after[0] <= target:
            share = (before[0] - target) / (before[0] - after[0])
            steps, seconds = (
                a + share * (b - a) for a, b in zip(before[1:], after[1:], strict=True)
            )
            return {"steps": steps, "seconds": seconds}
    return None


def in_words(results: Record) -> list[str]:
    """The decision's sentences, which its line of Python follows."""
    if not (decision := results["decision"]):
        return ["No optimizer trained. Try a lower --lr."]
    labels = {entry["optimizer"]: entry["label"] for entry in results["optimizers"]}
    best = labels[decision["optimizer"]]
    verdicts = {
        True: "which is beyond the seeds' spread",
        False: "which is within the seeds' spread, so take it as a tie",
        None: "but one seed cannot tell that from chance",
    }
    opening = f"Use {best}."
    if not _has_learnt(next(entry for entry in ranked(results) if "val_loss" in entry)):
        opening = (
            f"Use none yet: even {best} ended no better than the untrained model. Try fewer "
            "--steps, more data or another --lr."
        )
    sentences = [opening] + [
        f"Its loss is {lead['gap']:.3g} below that of {labels[lead['over']]}, "
        f"{verdicts[lead['beyond_spread']]}."
        if lead["gap"] >= 0
        else f"{labels[lead['over']]} reached a lower loss, but diverged on more seeds."
        for lead in decision["leads"]
    ]
    ours, theirs = map(decision["to_baseline"].get, (decision["optimizer"], decision["baseline"]))
    if ours and theirs and ours is not theirs and theirs["steps"] and theirs["seconds"]:
        sentences.append(
            f"It reaches the final loss of {labels[decision['baseline']]} in "
            f"{ours['steps'] / theirs['steps']:.0%} of the steps and "
            f"{ours['seconds'] / theirs['seconds']:.0%} of the time that AdamW needs."
        )
    return [*sentences, _schedule(results["settings"], decision["optimizer"])]


def _schedule(settings: dict[str, Any], optimizer: str) -> str:
    parts = [f"a {settings['schedule']} schedule"]
    if settings["warmup"]:
        own = "its own" if optimizer.lower().startswith("oam") else "a linear"
        parts.append(f"{own} warm-up over {settings['warmup']:.0%} of the steps")
    if settings["clip_grad_norm"]:
        parts.append(f"gradients clipped to {settings['clip_grad_norm']:g}")
    return f"These rates are for {' and '.join(parts)}:"
