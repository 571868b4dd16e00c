"""Draws the speed benchmark's results."""

from pathlib import Path

from lorakeet.base import Json

_BARS = {
    "Lorakeet": ("Lorakeet", "#1b9e77"),
    "TRL": ("TRL, fastest setting", "#7570b3"),
    "Trainer": ("Trainer", "#999999"),
}


def draw_chart(results: dict[str, dict[str, Json]], hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure  # only here, so that the benchmark runs without it

    figure = Figure(figsize=(7, 1.2 + 0.7 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, (prefix, (label, colour)) in enumerate(_BARS.items()):
        speeds = [
            max((r["speed"] for name, r in found.items() if name.startswith(prefix)), default=0)
            for found in results.values()
        ]
        bars = axes.barh(
            [row + 0.27 * (offset - 1) for row in range(len(results))], speeds, 0.25, label=label, color=colour
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel(f"Tokens a second on {hardware}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
