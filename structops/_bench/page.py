"""What the site and `--plot` show of the benchmarks, from the JSON of `structops bench`."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from structops._bench.case import FORWARD, TRAINING
from structops._bench.report import Table, duration, markdown, ratio, times
from structops._testing.table import rows_of

Result = dict[str, Any]
# These are timed for scale. They do another job, or are our own operator with other settings.
_YARDSTICKS = {"clone", "FFT", "computed", "merged", "10⁵ points", "tied", "tied complex64"}
_YARDSTICKS |= {"complex64", "float64", "bfloat16", "per position"}
_MODE = re.compile(f", ({re.escape(TRAINING)}|{FORWARD})$")


class Text(str):
    """Markdown, for a notebook to display."""

    def _repr_markdown_(self) -> str:
        return str(self)


def _load(file: str | Path) -> Any:
    return json.loads(Path(file).read_text(encoding="utf-8"))


def _span(ratios: list[float]) -> str:
    ends = (min(ratios), max(ratios)) if ratios else ()
    return " to ".join(dict.fromkeys(map(times, ends)))


def with_mode(case: Result) -> Result:
    """The case, with its `mode` taken out of its `table` and `label`."""
    trains = re.search("backward|training step|growth", case["table"] + case["label"])
    names = {key: _MODE.sub("", case[key]) for key in ("table", "label")}
    return case | names | {"mode": TRAINING if trains else FORWARD}


def read(file: str | Path, chapter: str) -> list[Result]:
    """A chapter's cases."""
    return [with_mode(case) for case in _load(file)["cases"] if case["chapter"] == chapter]


def _peers(case: Result) -> list[str]:
    return [name for name in case["times"] if name not in {"structops", *_YARDSTICKS}]


def _leads(cases: list[Result]) -> dict[str, list[tuple[str, float]]]:
    """By table, each case's mode, and its fastest peer's time as a multiple of ours."""
    found = defaultdict(list)
    for case in cases:
        if peers := _peers(case):
            found[case["table"]].append((case["mode"], min(ratio(case, name) for name in peers)))
    return found


def figure(cases: list[Result]) -> Figure:
    """A row for each table, with a mark for each case: our speed-up over its fastest peer."""
    leads = _leads(cases)
    drawn = Figure(figsize=(7.2, 1.2 + 0.36 * len(leads)), layout="constrained")
    ax = drawn.subplots()
    for mode, marker, shift in [(FORWARD, "o", -0.15), (TRAINING, "D", 0.15)]:
        rows = enumerate(leads.values())
        marks = [(lead, y + shift) for y, row in rows for kind, lead in row if kind == mode]
        if marks:
            ax.plot(*zip(*marks, strict=True), marker, markersize=5, alpha=0.7, label=mode)
    every = [1.0, *(lead for row in leads.values() for _, lead in row)]
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    ax.set(xscale="log", xlabel="speed-up over the fastest peer; in the grey we lose")
    ax.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    ax.set(
        xlim=(left := min(0.7, min(every) / 1.2), 1.3 * max(every)), ylim=(len(leads) - 0.5, -0.5)
    )
    ax.axvspan(left, 1, color="0.9", zorder=0)
    ax.set_yticks(range(len(leads)), list(leads))
    ax.minorticks_off()
    ax.grid(color="0.92")
    ax.spines[["top", "right"]].set_visible(False)
    drawn.legend(loc="outside upper right", ncols=2, frameon=False)
    return drawn


def _cell(case: Result | None) -> str:
    if case is None:
        return ""
    ours, others = case["times"]["structops"], []
    for name in [name for name in case["times"] if name != "structops"]:
        lost = name in _peers(case) and times(ratio(case, name)).startswith("0")
        others.append(("**{} {}**" if lost else "{} {}").format(name, times(ratio(case, name))))
    parts = [f"{duration(ours['seconds'])} ±{ours['spread'] / 2:.0%}", *others]
    if case.get("memory"):
        parts.append(f"memory {times(case['memory'])}")
    if errors := case.get("errors"):
        parts.append("errors " + " and ".join(f"{error:.4f}" for error in errors.values()))
    return ", ".join(part.replace(" ", "\N{NO-BREAK SPACE}") for part in parts)


def table(cases: list[Result]) -> Table:
    """Every case: our time, and each other contender's as a multiple of it. A loss is in bold."""
    groups: dict[str, dict[str, dict[str, Result]]] = defaultdict(lambda: defaultdict(dict))
    for case in cases:
        groups[case["table"]][case["label"]][case["mode"]] = case
    rows = [["Case", FORWARD.capitalize(), TRAINING.capitalize()]]
    for title, group in groups.items():
        rows.append([f"[{title}]{{.group}}", "", ""])
        rows += [[k, _cell(v.get(FORWARD)), _cell(v.get(TRAINING))] for k, v in group.items()]
    return rows


def _place(machine: Result) -> str:
    device = "{gpu}" if "gpu" in machine else "{threads} threads of {cpu}, {vector_width}"
    return f"{device}, torch {{torch}}".format(**machine)


def swept_on(sweep: str | Path, compiled: str | Path) -> Text:
    """Where the two sweeps were measured."""
    eager, other = (_place(_load(file)["machine"]) for file in (sweep, compiled))
    return Text(f"The sweep ran on {eager}{f'; compiled, on {other}' * (other != eager)}.")


def hardware(file: str | Path) -> str:
    """Where the benchmarks were measured."""
    return f"Measured on {_place(_load(file)['machine'])}."


def _losses(points: list[Result]) -> str:
    def behind(point: Result) -> float:
        return float(point["seconds"]["structops"] / min(point["seconds"].values()))

    if not points:
        return "at no point"
    worst = max(points, key=behind)
    shape, seconds = " × ".join(map(str, worst["shapes"][0])), worst["seconds"]["structops"]
    return (
        f"at {len(points)} point{'s' * (len(points) > 1)}, at worst by {times(behind(worst))} "
        f"(`{worst['operator']}` on {shape}, in {duration(seconds)})"
    )


def family_notes(family: str, bench: str | Path, sweep: str | Path, compiled: str | Path) -> str:
    """Its build time, its losses in the sweeps, and its growth. Only a family has them."""
    start_up, names = _load(bench)["start_up"].get(family), {row.name for row in rows_of(family)}
    if not start_up:
        return ""

    def own(file: str | Path, key: str) -> list[Result]:
        return [entry for entry in _load(file)[key] if entry["operator"].split()[0] in names]

    def growth(key: str) -> str:
        return _span([row[key][1] / row[key][0] for row in own(sweep, "growth")])

    return (
        f"At [random sizes](#method) we lose {_losses(own(sweep, 'slower'))}; and under "
        f"`torch.compile` {_losses(own(compiled, 'slower'))}. Ten times the batch takes "
        f"{growth('seconds')} as long, where a copy of as many bytes takes {growth('copy')}. "
        f"The kernels build in {duration(start_up['cold build'])}, "
        f"once, and then load in {duration(start_up['warm load'])}."
    )


def headlines(file: str | Path, chapter: str) -> Text:
    """For a chapter's overview: the range of our speed-up over each peer of a headline table."""
    cases = read(file, chapter)
    titles = {case["table"] for case in cases if case["headline"]}
    leads: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for peer in _peers(case) if case["table"] in titles else ():
            leads[case["table"], peer][case["mode"]].append(ratio(case, peer))
    modes = [mode for mode in (FORWARD, TRAINING) if any(mode in lead for lead in leads.values())]
    rows = [["Speed-up on a CPU", "Over", *map(str.capitalize, modes)]]
    for (title, peer), lead in leads.items():
        if peer != "derivation":
            rows.append([title, f"`{peer}`", *(_span(lead[mode]) for mode in modes)])
    return Text(markdown(rows))
