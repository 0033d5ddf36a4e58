"""Building and loading the smallest family's kernels, in real processes, when things go wrong."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import environment, python

import structops
from structops.runtime import loader
from structops.runtime.toolchain import (
    Target,
    families,
    find_compiler,
    platform_widths,
    vector_width,
)

BUILDING = "building the piecewise kernels"
USE = """
import torch, structops
for _ in range(2):
    y = structops.learned_nonlin(torch.tensor([[-1.0, 1.0]]), torch.tensor([[0.0, 2.0, 3.0]]), 0)
    assert y.tolist() == [[-2, 3]]
print(*torch.ops.loaded_libraries)
"""


def isolated(folder, **changes):
    """An environment with its own cache, no prebuilt libraries, and no fallback."""
    settings = {
        "STRUCTOPS_BACKEND": "native",
        "STRUCTOPS_CACHE_DIR": folder / "cache",
        "STRUCTOPS_PREBUILT_DIR": folder / "prebuilt",
        "STRUCTOPS_CXXFLAGS": "-O0",  # these tests are of the loader, and build many times
    }
    return environment(**settings | changes)


def start(env, code=USE, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=env, **pipes, **options)


def library_of(result):
    return Path(result.stdout.strip())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A cache that holds the library."""
    folder = tmp_path_factory.mktemp("built")
    assert BUILDING in python("-c", USE, env=isolated(folder)).stderr
    return folder / "cache"


@pytest.fixture
def warm(built, tmp_path):
    return shutil.copytree(built, tmp_path / "cache")


@pytest.fixture
def obeying_permissions():
    """A command prefix under which root, too, cannot write to a read-only folder."""
    if os.geteuid() != 0:
        return []
    if not shutil.which("setpriv"):
        pytest.skip("root ignores permissions, and there is no setpriv to stop that")
    return ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def test_importing_builds_nothing_and_imports_no_extras(tmp_path):
    code = "import sys, torch; old = {*sys.modules}; import structops; print(*{*sys.modules} - old)"
    added = python("-c", code, env=isolated(tmp_path)).stdout.split()
    unwanted = (
        "nbdev",
        "matplotlib",
        "gpytorch",
        "rich",
        "filelock",
        "torch._dynamo",
        "structops._testing",
        "structops._bench",
        "structops._cli",
    )
    assert "structops" in added and not [name for name in added if name.startswith(unwanted)]
    assert not list(tmp_path.iterdir())


def test_a_warm_load_is_silent(warm):
    result = python("-c", USE, env=isolated(warm.parent))
    assert result.stderr == "" and library_of(result).parent == warm


def test_a_reloaded_module_keeps_the_library_that_is_loaded(warm):
    again = """
import importlib, os
os.environ["STRUCTOPS_CXXFLAGS"] = "-DANOTHER_BUILD"
assert importlib.reload(structops.runtime.loader).load("piecewise")
"""
    assert python("-c", USE + again, env=isolated(warm.parent)).stderr == ""


def test_eight_cold_processes_build_once(tmp_path):
    processes = [start(isolated(tmp_path)) for _ in range(8)]
    outputs, errors = zip(*(process.communicate(timeout=900) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 8, errors
    assert "".join(errors).count(BUILDING) == 1
    assert {Path(output.strip()) for output in outputs} == set((tmp_path / "cache").glob("*.so"))


@pytest.mark.full
def test_a_build_killed_half_way_holds_nobody_up(tmp_path):
    process, cache = start(isolated(tmp_path)), tmp_path / "cache"
    while not list(cache.glob("*.build-*/*.o")):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGKILL)  # its compilers live on
    process.communicate()
    assert not list(cache.glob("*.so"))
    result = python("-c", USE, env=isolated(tmp_path))
    assert BUILDING in result.stderr and library_of(result).parent == cache
    assert not list(cache.glob("*.build-*/build.ninja"))


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "notebook"])
def test_ctrl_c_ends_a_build_and_its_compilers_and_the_next_call_starts_anew(send, tmp_path):
    """The compiler hangs until the interrupted process says otherwise."""
    compiler, hanging = tmp_path / "slow++", tmp_path / "hanging"
    compiler.write_text(f"""#!/bin/sh
[ "$1" != --version ] && [ ! -e '{tmp_path}/go' ] && echo $$ >> '{hanging}' && exec sleep 600
exec {find_compiler().command[0]} "$@"
""")
    compiler.chmod(0o755)
    code = f"""
import pathlib, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
try:
    exec({USE!r})
except KeyboardInterrupt:
    assert not list(pathlib.Path({str(tmp_path)!r}).glob("cache/*.build-*"))
    pathlib.Path({str(tmp_path)!r}, "go").touch()
    exec({USE!r})
"""
    process = start(isolated(tmp_path, CXX=compiler), code, start_new_session=True)
    deadline = time.monotonic() + 300
    while not (hanging.exists() and hanging.read_text()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    send(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0 and errors.count(BUILDING) == 2, errors
    assert Path(output.strip()).parent == tmp_path / "cache"
    for pid in hanging.read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_a_truncated_library_is_built_again(warm):
    [library] = warm.glob("*.so")
    size = library.stat().st_size
    os.truncate(library, size // 2)
    assert BUILDING in python("-c", USE, env=isolated(warm.parent)).stderr
    assert [path.stat().st_size for path in warm.glob("*.so")] == [size]


def test_a_read_only_cache_is_still_read(warm, obeying_permissions):
    warm.chmod(0o555)
    result = python("-c", USE, env=isolated(warm.parent), prefix=obeying_permissions)
    assert result.stderr == "" and library_of(result).parent == warm


def test_with_a_read_only_cache_and_home_it_builds_in_a_private_folder(
    tmp_path, obeying_permissions
):
    for name, mode in [("cache", 0o555), ("home", 0o555), ("temporary", 0o777)]:
        (tmp_path / name).mkdir(mode)
    env = isolated(
        tmp_path, HOME=tmp_path / "home", XDG_CACHE_HOME=None, TMPDIR=tmp_path / "temporary"
    )
    folder = library_of(python("-c", USE, env=env, prefix=obeying_permissions)).parent
    assert folder.parent == tmp_path / "temporary" and folder.stat().st_mode & 0o777 == 0o700


def test_a_changed_source_is_built_again_even_in_a_path_with_spaces(built, tmp_path):
    home = tmp_path / "my $project's: files"
    ignored = shutil.ignore_patterns("__pycache__")  # which other processes write to
    package = shutil.copytree(Path(structops.__file__).parent, home / "structops", ignore=ignored)
    cache = shutil.copytree(built, home / "cache")
    before = python("-c", USE, env=isolated(home), cwd=home)
    assert before.stderr == ""  # the key does not depend on where the sources are
    header = package / "csrc/common/binding/device.h"
    header.write_text(header.read_text().replace("cannot allocate", "has been edited"))
    after = python("-c", USE, env=isolated(home), cwd=home)
    assert BUILDING in after.stderr and library_of(after).parent == cache
    assert b"has been edited" in library_of(after).read_bytes()


@pytest.fixture
def empty_path(tmp_path):
    (tmp_path / "bin").mkdir()
    return tmp_path / "bin"


@pytest.mark.full
def test_ninja_need_not_be_on_the_path(tmp_path, empty_path):
    for tool in filter(None, map(shutil.which, ("as", "ld"))):
        (empty_path / Path(tool).name).symlink_to(tool)
    env = isolated(tmp_path, PATH=empty_path, CXX=find_compiler().command[0])
    assert library_of(python("-c", USE, env=env)).parent == tmp_path / "cache"


def test_without_a_compiler(tmp_path, empty_path):
    def run(backend, status=0):
        env = isolated(tmp_path, PATH=empty_path, CXX=None, STRUCTOPS_BACKEND=backend)
        return python("-W", "always::RuntimeWarning", "-c", USE, env=env, status=status)

    fallback = run("auto")
    assert fallback.stdout.strip() == "" and fallback.stderr.count("RuntimeWarning") == 1
    assert "no C++ compiler" in fallback.stderr and "Install g++" in fallback.stderr
    assert "BuildError: structops has no native piecewise kernels" in run("native", status=1).stderr
    assert run("torch").stderr == ""
    assert "STRUCTOPS_BACKEND must be" in run("fast", status=1).stderr


def test_native_raises_with_the_compilers_message(tmp_path):
    compiler = tmp_path / "grumpy compiler"
    compiler.write_text('#!/bin/sh\n[ "$1" = --version ] && exit 0\necho "not today" >&2\nexit 1\n')
    compiler.chmod(0o755)
    assert "not today" in python("-c", USE, env=isolated(tmp_path, CXX=compiler), status=1).stderr
    missing = python("-c", USE, env=isolated(tmp_path, CXX=tmp_path / "absent++"), status=1)
    assert "absent++" in missing.stderr and "No such file" in missing.stderr


def test_a_prebuilt_library_needs_no_compiler(tmp_path, empty_path):
    narrow = {"ATEN_CPU_CAPABILITY": "default"}
    library = library_of(
        python("-m", "structops", "build", "piecewise", env=isolated(tmp_path, **narrow))
    )
    assert library.parent == tmp_path / "prebuilt" and "portable" in library.name
    for capability in (narrow, {}):  # a wider CPU takes it too
        env = isolated(tmp_path, PATH=empty_path, CXX=None, **capability)
        result = python("-c", USE, env=env)
        assert result.stderr == "" and library_of(result) == library
    assert not (tmp_path / "cache").exists()
    report = python("-m", "structops", "doctor", env=env, status=1).stdout  # for the other families
    assert "prebuilt: piecewise" in report


@pytest.mark.full
def test_a_prebuilt_library_serves_any_torch_and_never_other_sources(tmp_path, empty_path):
    flagged = isolated(tmp_path, STRUCTOPS_CXXFLAGS="-O0 -DAT_BUILD_TIME")
    library = library_of(python("-m", "structops", "build", "piecewise", env=flagged))
    package = shutil.copytree(Path(structops.__file__).parent, tmp_path / "structops")
    code = f"import torch; torch.__version__ = type(torch.__version__)('2.99.0')\n{USE}"
    for flags in (None, "-DANOTHER"):
        env = isolated(tmp_path, PATH=empty_path, CXX=None, STRUCTOPS_CXXFLAGS=flags)
        assert library_of(python("-c", code, env=env, cwd=tmp_path)) == library
    with (package / "csrc/common/executor.h").open("a") as header:
        header.write("// edited\n")
    assert "no C++ compiler" in python("-c", USE, env=env, cwd=tmp_path, status=1).stderr


def test_flags_that_are_asked_for_come_before_a_prebuilt_library(tmp_path, monkeypatch):
    monkeypatch.setenv("STRUCTOPS_PREBUILT_DIR", str(tmp_path))
    monkeypatch.delenv("STRUCTOPS_CXXFLAGS", raising=False)
    monkeypatch.setattr(loader, "_from_cache", lambda *_: "a new build")

    def build(folder):
        (folder / "library.so").touch()
        return folder / "library.so"

    target = Target("piecewise")
    prebuilt = loader.obtain_library(tmp_path, loader.library_name(target, None), build)
    assert loader.locate(target) == prebuilt
    monkeypatch.setenv("STRUCTOPS_CXXFLAGS", "-g")
    assert loader.locate(target) == "a new build"


@pytest.mark.full
def test_all_widths_build_without_warnings(tmp_path):
    env = isolated(tmp_path, STRUCTOPS_CXXFLAGS="-Wall -Wextra -Werror")
    built = python("-m", "structops", "build", "--all-widths", env=env).stdout.splitlines()
    assert [Path(path).name.split("-")[1] for path in built] == platform_widths() * len(families())
    assert vector_width() in library_of(python("-c", USE, env=env)).name
