"""The table of results and its caveats, as text that the terminal and the report share."""

from rankone.recipes.comparison.results import ranked
from rankone.recipes.training.run_folder import Record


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
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def caveats(results: Record) -> list[str]:
    """What a reader must know before trusting the ranking."""
    notes = []
    for entry in ranked(results):
        label = entry["label"]
        if entry["edge"]:
            notes.append(
                f"* {label}'s best rate is the {entry['edge']} tried, so it may do better: "
                "widen the search with --resume --rates N."
            )
        if not entry["runs"]:
            notes.append(f"{label} diverged at every rate tried.")
        if entry["diverged_seeds"]:
            notes.append(
                f"{label} diverged on {entry['diverged_seeds']} of {results['seeds']} seeds; "
                "its figures are those of the others."
            )
    untested = [
        text
        for text, count in (("one learning rate", results["rates"]), ("one seed", results["seeds"]))
        if count == 1
    ]
    if untested:
        notes.append(
            f"Each optimizer had {' and '.join(untested)}, so small gaps mean little. "
            "--full searches five rates, then runs three seeds."
        )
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
