"""The table of results and its caveats, as text that the terminal and the report share."""

from rankone.recipes.comparison.decision import mean_curve, ranked
from rankone.recipes.training.run_folder import Record

# Of the untrained model's loss. A smaller rise at the end of a run is taken for noise.
_RISE = 0.02


def result_table(results: Record) -> tuple[list[str], list[list[str]]]:
    """The headings and the rows, best first."""
    entries = ranked(results)
    columns = {
        "Optimizer": [entry["label"] for entry in entries],
        "Rate": [_rate(entry) for entry in entries],
        "Val loss": [_loss(entry) for entry in entries],
        **dict(_metric_column(entries, name) for name in results["metrics"] if name != "val_loss"),
        "Optimizer, ms/step": [_mean(entry, "optimizer_ms_per_step", 2) for entry in entries],
        "Training, s": [_mean(entry, "train_seconds", 1) for entry in entries],
        "State, MiB": [f"{entry['optimizer_state_bytes'] / 2**20:.2f}" for entry in entries],
    }
    return _filled(columns)


def decision_table(results: Record) -> tuple[list[str], list[list[str]]] | None:
    """What else the search chose, and what each optimizer needs to reach AdamW's final loss."""
    entries = [entry for entry in ranked(results) if "val_loss" in entry]
    costs = (results["decision"] or {}).get("to_baseline", {})

    def cost(entry: Record, unit: str, form: str) -> str:
        reached = costs.get(entry["optimizer"])
        return format(reached[unit], form) if reached else "never" if costs else ""

    columns = {
        "Optimizer": [entry["label"] for entry in entries],
        "Settings": [_settings(entry) for entry in entries],
        "To AdamW's loss, steps": [cost(entry, "steps", ",.0f") for entry in entries],
        "To AdamW's loss, s": [cost(entry, "seconds", ".1f") for entry in entries],
    }
    headings, rows = _filled(columns)
    return (headings, rows) if len(headings) > 1 else None


def _filled(columns: dict[str, list[str]]) -> tuple[list[str], list[list[str]]]:
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def _settings(entry: Record) -> str:
    return " ".join(
        f"{name}={value:g}" + ("*" if name in entry["edges"] else "")
        for name, value in entry["tuned"].items()
        if name != "lr"
    )


def caveats(results: Record) -> list[str]:
    """What a reader must know before trusting the ranking."""
    notes = []
    for entry in ranked(results):
        label = entry["label"]
        for name, edge in entry["edges"].items():
            notes.append(
                f"* {label}'s best {'rate' if name == 'lr' else name} is the {edge} tried, so it "
                f"may do better: search on with --resume --budget {results['search_runs'] + 6}."
            )
        if entry["untuned"]:
            notes.append(
                f"The budget ran out before {label}'s {', '.join(entry['untuned'])}: search on "
                f"with --resume --budget {results['search_runs'] + 6}."
            )
        losses = mean_curve(entry, "val_loss")
        if losses and losses[-1] - min(losses) > _RISE * abs(losses[0]):
            notes.append(
                f"{label}'s loss was {min(losses):.3f} before it rose to {losses[-1]:.3f}, so the "
                "run may be too long for its data."
            )
        if not entry["runs"]:
            notes.append(f"{label} diverged at every rate tried.")
        if entry["diverged_seeds"]:
            notes.append(
                f"{label} diverged on {entry['diverged_seeds']} of {results['seeds']} seeds; "
                "its figures are those of the others."
            )
    counts = {"one learning rate": results["search_runs"], "one seed": results["seeds"]}
    untested = [text for text, count in counts.items() if count == 1]
    if untested:
        notes.append(
            f"Each optimizer had {' and '.join(untested)}, so small gaps mean little. "
            "--budget 12 tunes each in 12 runs, then runs three seeds."
        )
    if results["search_runs"] > 1 and not results["settings"]["score_apart"]:
        notes.append("The data that picked the settings also scored them, which flatters a little.")
    if results["jobs"] > 1:
        notes.append(
            f"Up to {results['jobs']} runs shared the machine, so times are longer and rougher "
            "than those of a run alone."
        )
    if len(results["machines"]) > 1:
        notes.append("The runs differ in hardware, threads or software, so times do not compare.")
    return notes


def _metric_column(entries: list[Record], name: str) -> tuple[str, list[str]]:
    if name == "val_accuracy" and all(e[name]["mean"] <= 1 for e in entries if name in e):
        return "Accuracy, %", [_cell(entry, name, 2, scale=100) for entry in entries]
    return f"Val {name.removeprefix('val_')}", [_cell(entry, name, 3) for entry in entries]


def _rate(entry: Record) -> str:
    return "" if entry["lr"] is None else f"{entry['lr']:g}" + ("*" if entry["edge"] else "")


def _loss(entry: Record) -> str:
    return _cell(entry, "val_loss", 3) or "diverged"


def _mean(entry: Record, name: str, digits: int, scale: float = 1) -> str:
    return f"{entry[name]['mean'] * scale:.{digits}f}" if name in entry else ""


def _cell(entry: Record, name: str, digits: int, scale: float = 1) -> str:
    deviation = entry.get(name, {}).get("std")
    spread = "" if deviation is None else f" ± {deviation * scale:.{digits}f}"
    return _mean(entry, name, digits, scale) + spread
