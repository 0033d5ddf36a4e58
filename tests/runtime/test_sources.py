"""The layout of `structops/csrc`, and what a library's key covers. Nothing is compiled."""

import re
import shutil

import pytest
from support import ROOT

from structops.runtime.cuda import CudaTarget
from structops.runtime.loader import library_name
from structops.runtime.toolchain import Target, families

CSRC = Target("butterfly").root


def sources_in(folder):
    return {path for path in folder.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")}


def included_by(family):
    """A family's files and all that they include, directly or not, on either device."""
    found, waiting = set(), sources_in(CSRC / family)
    while waiting:
        found.add(path := waiting.pop())
        names = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        waiting |= {CSRC / name for name in names} - found
    return found


@pytest.mark.parametrize("family", families())
def test_a_family_includes_only_files_that_its_keys_cover(family):
    assert included_by(family) <= {*Target(family).files(), *CudaTarget(family, "sm90").files()}


def test_common_holds_only_what_two_families_share():
    uses = [included_by(family) for family in families()]
    shared = sources_in(CSRC / "common")
    assert not [path for path in shared if sum(path in used for used in uses) < 2]


@pytest.mark.parametrize(
    ("kind", "variant", "suffixes"),
    [(Target, "portable", {".h"}), (CudaTarget, "sm90", {".h", ".cuh"})],
    ids=["cpu", "cuda"],
)
def test_a_change_to_any_shared_header_changes_the_key(kind, variant, suffixes, tmp_path):
    target = kind("piecewise", variant, shutil.copytree(CSRC, tmp_path / "csrc"))
    headers = [path for path in sources_in(target.root / "common") if path.suffix in suffixes]
    assert {path.parent.name for path in headers} == {"common", "binding", "cpu", "cuda"}
    names = {library_name(target, None)}
    for header in headers:
        header.write_text(header.read_text() + "// edited\n")
        names.add(library_name(target, None))
    assert len(names) == len(headers) + 1


@pytest.mark.parametrize("family", families())
def test_each_source_opens_by_naming_its_notebook(family):
    for path in sources_in(CSRC / family):
        opening = re.match(r"(//.*\n)*", path.read_text())[0]
        notebooks = re.findall(r"nbs/\S+\.ipynb", opening)
        assert notebooks, f"{family}/{path.name} names no notebook"
        for notebook in notebooks:
            assert (ROOT / notebook).is_file(), f"{family}/{path.name} names {notebook}"
