"""The command line.

A command exits with 0 if all is well, 1 if not, and 2 for a wrong command line. File names and
devices are checked before a run of several minutes, not after it.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import structops
from structops._cli import commands
from structops._testing.machine import devices
from structops.runtime.toolchain import BuildError, families


def _output_file(name: str) -> Path:
    path = Path(name)
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(f"expected a file that can be written, got {name!r}")
    return path


def _image_file(name: str) -> Path:
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg, .pdf or .jpg file, got {name!r}")
    return _output_file(name)


def _device(name: str) -> str:
    gpus = torch.cuda.device_count() if "cuda" in devices() else 0
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if name != "cpu" and not (match and int(match[1] or 0) < gpus):
        usable = f"cpu, cuda or cuda:0 to cuda:{gpus - 1}" if gpus else "cpu, as torch sees no GPU"
        raise argparse.ArgumentTypeError(f"expected {usable}, got {name!r}")
    return name


def _count(most: int, text: str) -> int:
    if not (text.isdecimal() and 1 <= float(text) <= most):
        raise argparse.ArgumentTypeError(f"expected an integer from 1 to {most}, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="structops", description=structops.__doc__)
    parser.add_argument("--version", action="version", version=f"structops {structops.__version__}")
    parser.set_defaults(run=commands.check, family=None, device=None, quick=False)
    subparsers = parser.add_subparsers(title="commands")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        if run is not commands.doctor:
            sub.add_argument("family", nargs="?", choices=families(), help="default: all")
        return sub

    check = command(
        "check", commands.check, "compare every operator with its derivation (the default)"
    )
    check.add_argument("--device", type=_device, help="cpu, cuda or cuda:N; default: both kinds")
    check.add_argument("--quick", action="store_true", help="leave out the largest samples")
    bench = command("bench", commands.bench, "time the operators against their peers")
    bench.add_argument("--device", type=_device, help="default: cuda if there is a GPU, else cpu")
    bench.add_argument("--json", type=_output_file, metavar="FILE", help="write the results here")
    bench.add_argument("--plot", type=_image_file, metavar="FILE", help="draw the results here")
    bench.add_argument(
        "--threads",
        type=partial(_count, 4096),
        default=torch.get_num_threads(),
        metavar="N",
        help="default: torch's",
    )
    bench.add_argument("--quick", action="store_true", help="only the headline cases, briefly")
    sweep = command("sweep", commands.sweep, "look for sizes at which plain torch is faster")
    sweep.add_argument("--device", type=_device, help="default: cuda if there is a GPU, else cpu")
    sweep.add_argument("--json", type=_output_file, metavar="FILE", help="write the results here")
    sweep.add_argument(
        "--points", type=partial(_count, 100_000), default=24, metavar="N", help="for each operator"
    )
    sweep.add_argument("--compile", action="store_true", help="put all under torch.compile")
    build = command(
        "build", commands.build, "prebuild the kernels, so that they load without a compiler"
    )
    build.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        help="default: cpu, and cuda if there is a GPU or TORCH_CUDA_ARCH_LIST names some",
    )
    build.add_argument(
        "--all-widths", action="store_true", help="for other CPUs of this architecture too"
    )
    command("doctor", commands.doctor, "show what this machine has, and what to fix")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `structops` command, and returns its exit status."""
    options = _parser().parse_args(argv)
    try:
        return int(options.run(options))
    except (BuildError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
