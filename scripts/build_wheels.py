"""Makes a platform wheel from the pure one in dist/, by adding every family's libraries to it.

On Linux the compilers are conda-forge's, which the Makefile installs. They build against glibc 2.28
and the C++ library of GCC 8, which are all that manylinux_2_28 promises. The bindings use only
torch's stable ABI, so its headers are enough, and one wheel serves every torch from 2.11.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from structops.runtime.cuda import CudaTarget, nvcc_at, parse_arch_list
from structops.runtime.loader import library_name, obtain_library
from structops.runtime.toolchain import (
    TORCH_ROOT,
    WIDTHS,
    Compiler,
    Target,
    compile_library,
    families,
    find_compiler,
)

ROOT = Path(__file__).resolve().parent.parent
TOOLS, DIST = ROOT / ".wheel-env", ROOT / "dist"
# Code for x.0 runs on every later x.y. The driver compiles the PTX for GPUs that are newer still.
GPUS = "7.5;8.0;8.6;9.0;10.0;12.0+PTX"
TORCH_LIBRARIES = "libtorch_cpu.so", "libtorch_cuda.so"
MACOS = "14.0"
LIMIT = 100 * 10**6  # bytes, at PyPI


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def manylinux_compiler(machine: str, folder: Path) -> Compiler:
    """A script in `folder` that calls g++ with the old libraries, as nvcc takes one program."""
    host = f"{machine}-conda-linux-gnu"
    [headers] = (TOOLS / "gcc8" / host / "include/c++").iterdir()
    [specs] = (TOOLS / "gcc/lib/gcc" / host).glob("*/builtin.specs")  # without conda's rpath
    command = [TOOLS / f"gcc/bin/{host}-g++", f"-specs={specs}", "-s", f"-L{folder}", "-nostdinc++"]
    command += [f"-isystem{path}" for path in (headers, headers / host, headers / "backward")]
    command += [f"-ffile-prefix-map={path}/=" for path in (ROOT, TORCH_ROOT.parent)]
    script = folder / "g++"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    for name in TORCH_LIBRARIES:  # empty: a library needs only their names, and torch loads them
        run(script, "-shared", f"-Wl,-soname,{name}", "-xc++", "/dev/null", "-o", folder / name)
    return find_compiler(str(script))


def builds(machine: str, folder: Path) -> list[tuple[Target, Compiler]]:
    """The wheel's libraries, each with its compiler."""
    if machine == "arm64":
        clang = find_compiler(f"clang++ -mmacosx-version-min={MACOS}")
        return [(Target(name, "portable"), clang) for name in families()]
    host = manylinux_compiler(machine, folder)
    widths = WIDTHS if machine == "x86_64" else ["portable"]
    found = [(Target(n, width, machine=machine), host) for n in families() for width in widths]
    if machine == "x86_64":
        # CUDA 12's runtime, linked statically, runs on the drivers of both CUDA 12 and CUDA 13.
        nvcc = nvcc_at(str(TOOLS / "gcc/bin/nvcc"), host)
        found += [(CudaTarget(name, parse_arch_list(GPUS)), nvcc) for name in families()]
    return found


def add_libraries(machine: str, package: Path, scratch: Path) -> None:
    """Those whose sources have not changed are kept from the last build, beside the compilers."""
    (kept := TOOLS / "libraries").mkdir(parents=True, exist_ok=True)
    (package / "_prebuilt").mkdir()
    for target, compiler in builds(machine, scratch):
        print(f"{machine}: {target.family}, {target.variant}", flush=True)
        build = partial(compile_library, target, compiler)
        shutil.copy(obtain_library(kept, library_name(target, None), build), package / "_prebuilt")


def audit(wheel: Path, folder: Path) -> None:
    """auditwheel adds to a copy the tag of the oldest system on which every library loads."""
    options = ["--patcher=none", "--only-plat", *(f"--exclude={n}" for n in TORCH_LIBRARIES)]
    run(sys.executable, "-m", "auditwheel", "repair", *options, "--wheel-dir", folder, wheel)
    [audited] = folder.iterdir()
    if max(map(int, re.findall(r"manylinux_2_(\d+)", audited.name))) > 28:
        sys.exit(f"{wheel.name} does not keep to its tag: auditwheel calls it {audited.name}.")


def make_wheel(machine: str, scratch: Path) -> None:
    [pure], wheel = DIST.glob("*-any.whl"), (sys.executable, "-m", "wheel")
    run(*wheel, "unpack", "--dest", scratch, pure)
    [tree] = scratch.glob("structops-*")
    add_libraries(machine, tree / "structops", scratch)
    system = f"macosx_{MACOS.replace('.', '_')}" if machine == "arm64" else "manylinux_2_28"
    [facts] = tree.glob("*.dist-info/WHEEL")
    text = facts.read_text().replace("Purelib: true", "Purelib: false")
    facts.write_text(text.replace("py3-none-any", f"py3-none-{system}_{machine}"))
    run(*wheel, "pack", "--dest-dir", scratch, tree)
    [packed] = scratch.glob("*.whl")
    if packed.stat().st_size > LIMIT:
        sys.exit(f"{packed.name} has {packed.stat().st_size:,} bytes, and PyPI takes {LIMIT:,}.")
    if machine != "arm64":
        audit(packed, scratch / "audited")
    shutil.copy(packed, DIST)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "machine", choices=["x86_64", "aarch64", "arm64"], help="arm64 is macOS, and needs a Mac"
    )
    with tempfile.TemporaryDirectory() as scratch:
        make_wheel(parser.parse_args().machine, Path(scratch))
