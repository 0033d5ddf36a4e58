"""Every family's benchmark cases: the `cases(device)` of its file here, if it has one."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from structops._bench.case import Case

_BUILT_ON = {"butterfly": ["models"], "interpolation": ["gp"]}  # these run with that family


def cases_of(family: str, device: str = "cpu") -> list[Case]:
    """A family's benchmark cases for `"cpu"` or for `"cuda"`."""
    chapters = [n for n in [family, *_BUILT_ON.get(family, ())] if find_spec(f"{__package__}.{n}")]
    files = {name: import_module(f"{__package__}.{name}") for name in chapters}
    return [replace(case, chapter=n) for n, file in files.items() for case in file.cases(device)]
