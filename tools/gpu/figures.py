"""Turns the times that bench.py takes into figures with intervals."""

import random
from collections.abc import Callable
from statistics import median, quantiles

# The nanoseconds of each tracer's burst, run side by side.
Round = dict[str, float]
Teams = list[list[Round]]
Figure = Callable[[list[Round], str], float]
RESAMPLES = 1000
# A recording of GPU work and host calls alone, and its settings.
BARE = "file, bare"
BARE_SETTINGS = "stacks=off pytorch=off memory=off host_samples=off counters=off"
# A sampled recording that begins after the program has made its graph.
LATE = "sampled, late"
# A recording by the gpufetto of `--baseline`.
BASELINE = "file, baseline"
# The other tools that show each kernel. Shares are given of the cheapest in a comparison.
PEERS_WITH_KERNELS = ("kineto", "nsys")
# Ends the name of a tracer that uses the CUPTI of `--newer-cupti`.
NEWER = ", newer CUPTI"


def added(rounds: list[Round], tracer: str) -> float:
    return median(times[tracer] / times["untraced"] for times in rounds) - 1


def points_over(base: str) -> Figure:
    def points(rounds: list[Round], tracer: str) -> float:
        return median((times[tracer] - times[base]) / times["untraced"] for times in rounds)

    return points


def share_of(peer: str) -> Figure:
    return lambda rounds, tracer: added(rounds, tracer) / added(rounds, peer)


def resample(teams: Teams) -> list[Round]:
    """Draws teams, and then their rounds, since a team's rounds share its processes' luck."""
    drawn = random.choices(teams, k=len(teams))
    return [times for team in drawn for times in random.choices(team, k=len(team))]


def table(workload: str, teams: Teams) -> str:
    rounds = [times for team in teams for times in team]
    resamples = [resample(teams) for _ in range(RESAMPLES)]
    columns: dict[str, Figure] = {"added, %": added}
    for base in ("floor", "traced", BASELINE):
        if base in rounds[0]:
            columns[f"over {base}, points"] = points_over(base)
    peers = [name for name in rounds[0] if name in PEERS_WITH_KERNELS]
    if peers:
        peer = min(peers, key=lambda name: added(rounds, name))
        columns[f"of the time that {peer} adds, %"] = share_of(peer)

    def cell(figure: Figure, tracer: str) -> str:
        low, *_, high = quantiles((100 * figure(drawn, tracer) for drawn in resamples), n=40)
        return f"{100 * figure(rounds, tracer):+.1f} ({low:.1f} to {high:.1f})"

    def row(tracer: str) -> list[str]:
        low, middle, high = quantiles(times[tracer] / 1000 for times in rounds)
        cells = [cell(figure, tracer) for figure in columns.values()]
        return [tracer, f"{middle:.2f} ({low:.2f} to {high:.2f})", *cells]

    head = ["tracer", "median µs (quartiles)", *columns]
    lines = [head, ["---"] * len(head), *map(row, rounds[0])]
    title = f"\n{workload}: {len(rounds)} rounds of {len(teams)} teams, with 95% intervals\n"
    return title + "\n".join(f"| {' | '.join(line)} |" for line in lines)
