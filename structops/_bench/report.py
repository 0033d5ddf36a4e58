"""The tables that the terminal and the benchmarks page show.

They are made from the JSON that `structops bench --json` writes: `machine`, a list of `cases`, and
`start_up` times by family.
"""

from typing import Any

Table = list[list[str]]  # the first row holds the headings


def duration(seconds: float) -> str:
    """A time in three digits, with its unit."""
    scale, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    )
    return f"{seconds * scale:.3g} {unit}"


def times(factor: float) -> str:
    """A ratio in about two digits."""
    return (
        f"{factor:.0f}×"
        if factor >= 9.95
        else f"{factor:.1f}×"
        if factor >= 0.995
        else f"{factor:.2f}×"
    )


def ratio(case: dict[str, Any], peer: str) -> float:
    """The peer's time as a multiple of ours."""
    return float(case["times"][peer]["seconds"] / case["times"]["structops"]["seconds"])


def by_table(results: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The cases, by their table's title."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for case in results["cases"]:
        groups.setdefault(case["table"], []).append(case)
    return groups


def tables(results: dict[str, Any]) -> dict[str, Table]:
    """By title: our time, each peer's as a multiple of it, and our memory."""
    found = {}
    for title, cases in by_table(results).items():
        peers = list(dict.fromkeys(name for case in cases for name in case["times"]))[1:]
        scored = list(dict.fromkeys(name for case in cases for name in case.get("errors", ())))
        memory = any(case.get("memory") for case in cases)
        errors = [f"error of {name}" for name in scored]
        table = [["Size", "structops", *peers, *["memory"] * memory, *errors]]
        for case in cases:
            ours, own = case["times"]["structops"], case.get("errors", {})
            table.append([case["label"], f"{duration(ours['seconds'])} ±{ours['spread'] / 2:.0%}"])
            table[-1] += [times(ratio(case, p)) if p in case["times"] else "" for p in peers]
            table[-1] += [times(case["memory"]) if case.get("memory") else ""] * memory
            table[-1] += [f"{own[name]:.4f}" if name in own else "" for name in scored]
        found[title] = table
    if start_up := results["start_up"]:
        steps = list(next(iter(start_up.values())))
        rows = [[family, *map(duration, seconds.values())] for family, seconds in start_up.items()]
        found["Start-up"] = [["Family", *steps], *rows]
    return found


def share_of_bound(case: dict[str, Any]) -> float:
    """The least time that the machine allows, over ours."""
    bound = max(case["roofline"]["memory"], case["roofline"]["arithmetic"])
    return float(bound / case["times"]["structops"]["seconds"])


def rooflines(cases: list[dict[str, Any]]) -> Table:
    """Each case's work, and how near it comes to its bound."""
    table = [["Case", "Size", "MB", "Million multiply-adds", "Bound by", "Share of the bound"]]
    for case in cases:
        work = case["roofline"]
        amounts = [f"{float(f'{work[key] / 1e6:.3g}'):g}" for key in ("bytes", "multiply_adds")]
        limit = max(["memory", "arithmetic"], key=work.get)
        table.append([case["table"], case["label"], *amounts, limit, f"{share_of_bound(case):.0%}"])
    return table


def slower_points(points: list[dict[str, Any]]) -> Table:
    """Points of the sweep, the one where we are furthest behind first."""
    table = [["Operator", "Shapes", "Settings", "structops", "Ahead", "By"]]
    for point in sorted(
        points, key=lambda p: min(p["seconds"].values()) / p["seconds"]["structops"]
    ):
        seconds, best = point["seconds"], min(point["seconds"], key=point["seconds"].get)
        shapes = ", ".join("×".join(map(str, shape)) for shape in point["shapes"][:3])
        settings = "{dtype}, {layout}, {threads} thr., {mode}".format(**point)
        gap = duration(seconds["structops"]), best, times(seconds["structops"] / seconds[best])
        table.append([point["operator"], shapes, settings, *gap])
    return table


def growths(rows: list[dict[str, Any]]) -> Table:
    """Each operator at a usual batch, and at ten times that."""
    table = [["Operator", "Batch", "Time", "At ten times", "A copy", "Memory", "At ten times"]]
    for row in rows:
        grown = (times(row[key][1] / row[key][0]) for key in ("seconds", "copy"))
        figures = duration(row["seconds"][0]), *grown, *map(times, row["memory"])
        table.append([row["operator"], f"{row['batch']:,}", *figures])
    return table


def markdown(table: Table) -> str:
    """A table as Markdown."""
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
