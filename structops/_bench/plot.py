"""The figure of `structops bench --plot` and of the benchmarks page."""

from typing import Any

from matplotlib.figure import Figure

from structops._bench.report import by_table, ratio


def plot(results: dict[str, Any]) -> Figure:
    """A panel for each headline table, or for all: every peer's time as a multiple of ours."""
    every = by_table(results)
    panels = {title: cases for title, cases in every.items() if cases[0]["headline"]} or every
    figure = Figure(figsize=(8, 3.1 * len(panels)), layout="constrained")
    for ax, (title, cases) in zip(
        figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True
    ):
        peers = [name for name in cases[0]["times"] if name != "structops"]
        width = 0.8 / len(peers)
        for i, peer in enumerate(peers):
            places = [k + (i + 0.5) * width - 0.4 for k in range(len(cases))]
            ax.bar(places, [ratio(case, peer) - 1 for case in cases], width, bottom=1, label=peer)
        ax.axhline(1, color="black", linewidth=1)
        ax.set(title=title, yscale="log", xlabel="size", ylabel="time, as a multiple of ours")
        ax.set_xticks(range(len(cases)), [case["label"].replace("), ", ")\n") for case in cases])
        ax.tick_params("x", labelsize="small" if len(cases) < 6 else "x-small")
        ax.yaxis.set_major_formatter("{x:g}×")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
