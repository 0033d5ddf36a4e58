"""Every family's rows, in one place: the `OPERATORS` and any `MODULES` of its file here."""

from importlib import import_module

from structops._testing.rows import ModuleRow, Row
from structops.runtime.toolchain import families

_FIRST = "butterfly", "piecewise", "spectral", "interpolation", "vecchia"
_FILES = [import_module(f"{__package__}.{name}") for name in dict.fromkeys([*_FIRST, *families()])]

OPERATORS: list[Row] = [row for file in _FILES for row in file.OPERATORS]
MODULES: list[ModuleRow] = [row for file in _FILES for row in getattr(file, "MODULES", ())]


def rows_of(family: str | None) -> list[Row]:
    """The rows of one family, or of all."""
    return [row for row in OPERATORS if family in (None, row.family)]
