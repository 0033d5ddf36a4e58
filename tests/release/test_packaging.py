"""The package as users get it: installed elsewhere, with no nbdev, and building its own kernels."""

import importlib.metadata
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT, environment, python

from structops.runtime.loader import locate
from structops.runtime.toolchain import Target, families

USE = """
import importlib.util, torch, structops
assert not importlib.util.find_spec("nbdev")
structops.nn.LearnedNonlin(8)(torch.ones(2, 8)).sum().backward()
print(structops.__file__, *torch.ops.loaded_libraries, sep="\\n")
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a build needs, so that it leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    ignored = shutil.ignore_patterns("__pycache__", "_prebuilt")
    shutil.copytree(ROOT / "structops", folder / "structops", ignore=ignored)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The sdist, and the wheel built from it."""
    pytest.importorskip("build.__main__")
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, source)
    return folder


def link_dependencies(requirements, site):
    """Links this environment's copies of the requirements, and of theirs, into another."""
    for requirement in map(Requirement, requirements or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = importlib.metadata.distribution(requirement.name)
            tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
            for top in (new := [top for top in tops if not (site / top).exists()]):
                (site / top).symlink_to(found.locate_file(top))
            if new:
                link_dependencies(found.requires, site)


def install(venv, *arguments):
    python("-m", "venv", venv)
    env = environment(PYTHONPATH=None)
    python("-m", "pip", "install", *arguments, executable=venv / "bin/python", env=env)


def check_installed(venv, scratch, *command):
    settings = {"STRUCTOPS_CACHE_DIR": scratch / "cache", "STRUCTOPS_PREBUILT_DIR": None}
    env = environment(STRUCTOPS_BACKEND="native", PYTHONPATH=None, **settings)
    result = python("-c", USE, executable=venv / "bin/python", env=env, cwd=scratch)
    package, library = map(Path, result.stdout.splitlines())
    assert package.is_relative_to(venv) and library.parent == scratch / "cache"
    assert (package.parent / "py.typed").exists()
    sources = [
        {path.relative_to(root) for path in (root / "csrc").rglob("*")}
        for root in (package.parent, ROOT / "structops")
    ]
    assert sources[0] == sources[1]
    checked = python(*command, executable=venv / "bin/structops", env=env, cwd=scratch)
    assert "All operators agree" in checked.stdout


def test_twine_accepts_both(dist):
    pytest.importorskip("twine")
    assert python("-m", "twine", "check", "--strict", *dist.iterdir()).stdout.count("PASSED") == 2


def test_the_sdist_has_the_changelog(dist):
    [sdist] = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        shipped = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/CHANGELOG.md").read()
    assert shipped == (ROOT / "CHANGELOG.md").read_bytes()


def check_without_a_compiler(venv, scratch):
    """On the fallback, and then on libraries that were built while there was one."""
    settings = {"PYTHONPATH": None, "STRUCTOPS_PREBUILT_DIR": None, "CXX": None}
    bare = environment(PATH=venv / "bin", STRUCTOPS_CACHE_DIR=scratch / "empty", **settings)
    run = partial(python, executable=venv / "bin/structops", cwd=scratch)
    fallback = run("check", env=bare)
    assert "no C++ compiler" in fallback.stderr and " kernel " not in fallback.stdout
    run("build", env=environment(STRUCTOPS_CACHE_DIR=scratch / "cache", **settings))
    prebuilt = run("check", env=bare | {"STRUCTOPS_BACKEND": "native"})
    assert " derivation " not in prebuilt.stdout
    assert all("All operators agree" in result.stdout for result in (fallback, prebuilt))


def test_the_wheel_works_with_only_its_declared_dependencies(dist, tmp_path):
    venv, [wheel] = tmp_path / "venv", dist.glob("*.whl")
    install(venv, "--no-deps", "--no-index", wheel)
    [site] = venv.glob("lib/python*/site-packages")
    [metadata] = site.glob("structops-*.dist-info")
    link_dependencies(importlib.metadata.PathDistribution(metadata).requires, site)
    (venv / "bin/ninja").symlink_to(shutil.which("ninja", path=Path(sys.executable).parent))
    check_installed(venv, tmp_path, "check", "piecewise")


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_pip_installs_it_into_a_fresh_environment(kind, source, dist, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # pip will compile nothing
    if kind == "git":
        clone = shutil.copytree(source, tmp_path / "repository")
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", clone]
        for command in (
            ["init"],
            ["add", "structops", "*.toml", "*.md", "LICENSE"],
            ["commit", "-m", "All"],
        ):
            subprocess.run([*git, *command], check=True, capture_output=True)
        what = [f"git+{clone.as_uri()}"]
    else:
        refused = "--no-binary" if kind == "sdist" else "--only-binary"
        what = ["--find-links", dist, refused, "structops", "structops"]
    venv, torch = tmp_path / "venv", importlib.metadata.version("torch").partition("+")[0]
    install(venv, "--no-compile", f"torch=={torch}", *what)
    # Libraries are named by their sources. So these are built again only if the copies differ.
    (tmp_path / "cache").mkdir()
    for family in set(families()) - {"piecewise"}:
        shutil.copy(locate(Target(family)), tmp_path / "cache")
    check_installed(venv, tmp_path)
    if kind == "wheel":
        check_without_a_compiler(venv, tmp_path)
    shutil.rmtree(venv)
