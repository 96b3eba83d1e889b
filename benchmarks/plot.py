"""Draws the fan-out benchmark's JSON as a bar chart. It needs matplotlib."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from benchmarks.fan_out import APART, INT8, SHARED

_OURS = (SHARED, APART, INT8)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="from python -m benchmarks.fan_out --json")
    parser.add_argument("picture", type=Path, help="its suffix picks the format")
    arguments = parser.parse_args(argv)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        parser.error("this needs matplotlib. Run: pip install matplotlib")
    try:
        report = json.loads(arguments.report.read_text())
        times = {name: figure["seconds"] for name, figure in report["figures"].items()}
        # Reports from before each run was kept have only the median.
        runs = {name: figure.get("runs", [times[name]]) for name, figure in report["figures"].items()}
        ours, title = times[SHARED], f"Fan-out at {report['arguments']['model']}, on {report['hardware']}"
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{arguments.report} is no report of the fan-out benchmark: {error!r}")

    names = sorted(times, key=times.__getitem__, reverse=True)
    figure = Figure(figsize=(8, 1.1 + 0.35 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [f"hybridlm, {name}" if name in _OURS else name for name in names],
        [times[name] for name in names],
        color=["#1f6feb" if name in _OURS else "#9aa4af" for name in names],
    )
    for row, name in enumerate(names):
        fastest, slowest = min(runs[name]), max(runs[name])
        axes.hlines(row, fastest, slowest, color="black", linewidth=1)
        label = f"{times[name]:.1f} s, {times[name] / ours:.2f}x"
        axes.annotate(label, (slowest, row), xytext=(4, 0), textcoords="offset points", verticalalignment="center")
    axes.set(xlabel="median seconds, with the range of runs; less is better", xlim=(0, 1.3 * max(times.values())))
    figure.suptitle(title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
