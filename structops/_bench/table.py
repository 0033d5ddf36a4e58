"""Every family's benchmark cases: the `cases(device)` of its file here."""

from importlib import import_module

from structops._bench.case import Case

_BUILT_ON = {"butterfly": ["models"], "interpolation": ["gp"]}  # these run with that family


def cases_of(family: str, device: str = "cpu") -> list[Case]:
    """A family's benchmark cases for `"cpu"` or for `"cuda"`."""
    files = [import_module(f"{__package__}.{n}") for n in [family, *_BUILT_ON.get(family, ())]]
    return [case for file in files for case in file.cases(device)]
