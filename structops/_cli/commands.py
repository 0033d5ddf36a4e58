"""What each command does. It takes the parsed options, and returns its exit status."""

import argparse
import json
import os
from typing import Any

import torch

from structops._bench import report
from structops._bench.fresh import peak_bytes, start_up_seconds
from structops._bench.roofline import peak_rate
from structops._bench.run import run_case
from structops._bench.sweep import growth, is_slower, timed_points
from structops._bench.table import cases_of
from structops._cli.doctor import examine
from structops._cli.terminal import progress, show
from structops._testing.check import check_row
from structops._testing.machine import devices, machine
from structops._testing.table import rows_of
from structops.runtime.backends import backend, current_backend
from structops.runtime.loader import load, prebuild, target_for
from structops.runtime.toolchain import Target, families, platform_widths


def _chosen_families(options: argparse.Namespace) -> list[str]:
    return [options.family] if options.family else families()


def _chosen_devices(options: argparse.Namespace) -> list[str]:
    """The kinds of device to run on. A GPU that is named by number becomes the current one."""
    if options.device is None:
        return devices()
    kind, _, index = options.device.partition(":")
    if index:
        torch.cuda.set_device(int(index))
    return [kind]


def check(options: argparse.Namespace) -> int:
    """Compares every operator with its derivation."""
    table, failures = [["Operator", "Device", "Ran", "Worst error", "Allowed", "In", "Result"]], 0
    rows = [
        row.on(device) for device in _chosen_devices(options) for row in rows_of(options.family)
    ]
    for row in progress([(f"{row.title} on {row.device}", row) for row in rows]):
        choice = current_backend()
        native = choice != "torch" and load(row.family, row.device, required=choice == "native")
        with backend("native" if native else "torch"):  # `auto` would hide a kernel that is wrong
            dtype, worst = max(check_row(row, options.quick), key=lambda result: result[1].share)
        failures += not worst.share <= 1
        numbers = f"{worst.error:.1e}", f"{worst.allowed:.1e}", str(dtype).removeprefix("torch.")
        ran, result = "kernel" if native else "derivation", "ok" if worst.share <= 1 else "MISMATCH"
        ran = "torch" if row.plain else ran
        table.append([row.title, row.device, ran, *numbers, result])
    show("Values and gradients, in every dtype", table)
    print(f"{failures} of {len(table) - 1} checks failed." if failures else "All operators agree.")
    return 1 if failures else 0


def bench(options: argparse.Namespace) -> int:
    """Times the operators against their peers."""
    torch.set_num_threads(options.threads)
    device = _chosen_devices(options)[-1]
    results: dict[str, Any] = {"machine": machine(device), "cases": [], "start_up": {}}
    for family in _chosen_families(options):
        load(family, device)
        cases = list(enumerate(cases_of(family, device)))
        if options.quick:
            headlines = [(i, case) for i, case in cases if case.headline and case.rounds >= 15]
            cases = headlines or cases[:1]
        for index, case in progress([(f"{c.table}: {c.label}", (i, c)) for i, c in cases]):
            result = {"family": family, **run_case(case, options.quick)}
            unit = (
                peak_bytes(family, index, device, case.memory_of)
                if case.memory_of
                else case.input_bytes
            )
            if unit and (peak := peak_bytes(family, index, device)):
                result["memory"] = peak / unit
            results["cases"].append(result)
        if not options.quick and results["machine"]["compiler"] != "none":
            for _ in progress([(f"a cold build of {family}", None)]):
                results["start_up"][family] = start_up_seconds(family, device)
    hardware = "{gpu}" if device == "cuda" else "{cpu}, {vector_width}, {threads} threads"
    print(f"{hardware}, torch {{torch}}, {{compiler}}".format(**results["machine"]))
    print("Other columns give time as a multiple of ours.\n")
    for title, table in report.tables(results).items():
        show(title, table)
    results["peak"] = peak_rate(device, options.threads)
    rate = f"a peak of {results['peak'] / 1e9:.0f} billion multiply-adds a second"
    title = f"Against a copy of as many bytes, and {rate}"
    show(title if results["cases"] else "There are no cases.", report.rooflines(results["cases"]))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.plot:
        from structops._bench.page import figure, with_mode  # matplotlib is slow to import

        figure(list(map(with_mode, results["cases"]))).savefig(options.plot, dpi=150)
    return 0


def sweep(options: argparse.Namespace) -> int:
    """Lists the random points at which plain torch is faster."""
    device = _chosen_devices(options)[-1]
    points: list[Any] = []
    growths: list[Any] = []
    rows = [row for row in rows_of(options.family) if not row.plain]
    for row in progress([(row.title, row) for row in rows]):
        points += timed_points(row, options.points, device, options.compile)
        growths += [growth(row)] if device == "cpu" and not options.compile else []
    slower = [point for point in points if is_slower(point["seconds"])]
    show(
        f"Plain torch is faster at {len(slower)} of {len(points)} points",
        report.slower_points(slower),
    )
    if growths:
        show("Growth. Memory is a multiple of the bytes moved", report.growths(growths))
    if options.json:
        found = {"machine": machine(device), "points": len(points), "slower": slower}
        options.json.write_text(json.dumps(found | {"growth": growths}) + "\n")
    return 0


def build(options: argparse.Namespace) -> int:
    """Prebuilds the kernels."""
    names_gpus = torch.version.cuda and os.environ.get("TORCH_CUDA_ARCH_LIST")
    kinds = [options.device] if options.device else ["cpu", "cuda"] if names_gpus else devices()
    targets = []
    for kind in kinds:
        for name in _chosen_families(options):
            if kind == "cpu" and options.all_widths:
                targets += [Target(name, width) for width in platform_widths()]
            else:
                targets.append(target_for(name, kind))
    for target in progress([(f"{t.family}, {t.variant}", t) for t in targets]):
        print(prebuild(target))
    return 0


def doctor(_: argparse.Namespace) -> int:
    """Shows what this machine has, and what to fix."""
    findings = list(examine())
    show(
        "",
        [
            ["", "Status", "Found"],
            *([f.topic, "FIX" if f.problem else "ok", f.text] for f in findings),
        ],
    )
    return int(any(finding.problem for finding in findings))
