"""Draws the figures of theory.md and prints the numbers that it quotes. It takes under a minute."""

import math
import statistics
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import nn

import rankone
from rankone import potentials

IMAGES = Path(__file__).parent / "images"


class ExactNuclear(potentials.Nuclear):
    """Steps along the SVD's subgradient, not Newton–Schulz's approximation of it."""

    def direction(self, m):
        return self.subgradient(m)


def randn(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def panels(count):
    figure = Figure(figsize=(3.7 * count, 3.2), layout="constrained")
    return figure, figure.subplots(1, count)


def column(monitor, key):
    return [record[key] for record in monitor.records]


def descend(potential, start, target, rates, **settings):
    """Minimizes ½‖X − target‖², and yields the monitor and the loss after each step."""
    x = start.clone()
    optimizer = rankone.LionK([x], potential, **settings)
    monitor = rankone.Monitor(optimizer)
    for lr in rates:
        optimizer.param_groups[0]["lr"] = lr
        x.grad = x - target
        optimizer.step()
        yield monitor, (x - target).square().sum().item() / 2


def spectra():
    """What each direction does to a matrix that a few directions dominate."""
    u, _, vh = torch.linalg.svd(randn(48, 32, seed=0), full_matrices=False)
    m = u * torch.arange(1, 33) ** -1.5 @ vh
    figure, (left, right) = panels(2)
    ranks = range(1, 33)
    for label, potential in {
        "Frobenius": potentials.Frobenius(),
        "L1": potentials.L1(),
        "Nuclear": potentials.Nuclear(),
        "SplitNuclear": potentials.SplitNuclear(),
        "RowNorm": potentials.RowNorm(),
        "RotatedL1": potentials.RotatedL1(),
    }.items():
        sizes = potential.decompose(m).coefficients.abs().sort(descending=True).values
        left.loglog(range(1, len(sizes) + 1), sizes, label=label)
        values = torch.linalg.svdvals(potential.subgradient(m))
        right.semilogy(ranks, values / values[0])
    left.set(title="Coefficients of one 48 × 32 matrix", xlabel="term", ylim=(1e-4, 2))
    right.set(title="Singular values of its subgradient", xlabel="rank", ylabel="over the largest")
    figure.legend(loc="outside right center", frameon=False)
    figure.set_figwidth(9)
    return figure


def constraint():
    figure, (left, middle, right) = panels(3)
    start, target = 6 * randn(12, 8, seed=1), 4 * randn(12, 8, seed=2)
    rates = [0.05 * 0.995**t for t in range(800)]
    for axes, cases in {
        left: {
            "Frobenius": potentials.Frobenius(),
            "L1": potentials.L1(),
            "Nuclear, exact": ExactNuclear(),
            "Newton–Schulz": potentials.Nuclear(),
        },
        middle: {"RowNorm": potentials.RowNorm(), "RotatedL1": potentials.RotatedL1()},
    }.items():
        for label, potential in cases.items():
            *_, (monitor, _) = descend(potential, start, target, rates, weight_decay=1)
            values = column(monitor, "constraint")
            axes.plot(values, label=label, linewidth=1)
            print(
                f"{label}: constraint {statistics.mean(values[-100:]):.3f} over the last 100 steps"
            )
        axes.axhline(1, color="black", linestyle=":", linewidth=1)
        axes.set(xlabel="step", ylabel="constraint", ylim=(0, 3.5))
        axes.legend(loc="lower center", ncols=2, frameon=False, fontsize="small")
    left.set_title("Static potentials")
    middle.set_title("Redrawn bases")

    losses, values = [], []
    settings = {"weight_decay": 0.1, "betas": (0.9, 0.99)}
    for monitor, loss in descend(
        potentials.Frobenius(), 0 * start, target / 4, [0.02] * 400, **settings
    ):
        losses.append(loss)
        values.append(monitor.summary(loss)["lyapunov"])
    right.semilogy(losses, label="loss")
    right.semilogy(values, label="Lyapunov value")
    right.set(title="Momentum overshoots", xlabel="step")
    right.legend(frameon=False)
    return figure


def variation():
    """ROBN on a small classifier, with a fresh batch at each step."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 10))
    layers = [nn.Linear(32, 64), nn.LeakyReLU(), nn.Linear(64, 64), nn.LeakyReLU()]
    model = nn.Sequential(*layers, nn.Linear(64, 10))
    optimizer = rankone.ROBN(model, basis="haar")
    monitor = rankone.Monitor(optimizer)
    means, errors = [], []
    for _ in range(2000):
        x = torch.randn(256, 32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), teacher(x).argmax(1)).backward()
        optimizer.step()
        summary = monitor.summary()
        means.append(summary["mean_basis_variation"])
        errors.append(summary["standard_error"])
    series = torch.tensor(column(monitor, "basis_variation")).view(len(means), -1).sum(1).tolist()
    lags = range(1, 9)
    correlations = [statistics.correlation(series[:-lag], series[lag:]) for lag in lags]
    partial_sums = [mean * count for count, mean in enumerate(means, 1)]
    print(
        f"variation: mean {means[-1]:.2g}, standard error {errors[-1]:.2g}, standard deviation "
        f"{errors[-1] * math.sqrt(len(means)):.2g}, lag-1 correlation {correlations[0]:.2f}, "
        f"partial sums above 0 on {statistics.mean(s > 0 for s in partial_sums):.0%} of steps"
    )

    figure, (left, middle, right) = panels(3)
    steps = range(1, len(means) + 1)
    left.plot(steps, series, linewidth=0.4)
    left.set(title="Basis variation", xlabel="step")
    middle.fill_between(steps, [-e for e in errors], errors, alpha=0.25, label="± standard error")
    middle.plot(steps, means, linewidth=0.8, label="mean")
    middle.set(title="Its running mean", xlabel="step", ylim=(-5 * errors[-1], 5 * errors[-1]))
    middle.legend(frameon=False)
    right.bar(lags, correlations)
    right.axhline(0, color="black", linewidth=0.8)
    right.set(title="Its autocorrelation", xlabel="lag", ylim=(-0.6, 0.2))
    return figure


def print_mean_row_norms():
    """D.1 gives every matrix of one Frobenius norm the same mean potential."""
    potential = potentials.RowNorm("haar")
    for label, m in {"rank 1": torch.ones(16, 16) / 16, "rank 16": torch.eye(16) / 4}.items():
        mean = statistics.mean(potential.value(m, step=step).item() for step in range(1000))
        print(f"RowNorm of a unit 16 × 16 matrix of {label}: {mean:.2f} over 1,000 Haar bases")


if __name__ == "__main__":
    torch.set_num_threads(1)
    matplotlib.rcParams.update({"axes.spines.right": False, "axes.spines.top": False})
    matplotlib.rcParams["axes.formatter.limits"] = (-3, 4)
    for draw in (spectra, constraint, variation):
        draw().savefig(IMAGES / f"theory-{draw.__name__}.png", dpi=100)
    print_mean_row_norms()
