"""Writes the site's sidebar from the pages in docs/, so that a new page or family needs no entry.

A folder is a chapter, named by its overview. Pages numbered 9x are helpers, and stand with the
runtime's under "Internals".
"""

import json
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parent.parent
FIRST = (
    "butterfly",
    "piecewise",
    "spectral",
    "interpolation",
    "vecchia",
    "gp",
    "affine",
    "recurrent",
)
LAST = "models", "guides", "internals"


def pages(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(f"docs/{pattern}.ipynb"))


def title(chapter: str) -> str:
    overview = ROOT / "nbs" / chapter / "00_overview.ipynb"
    first = json.loads(overview.read_text(encoding="utf-8"))["cells"][0]
    return first["source"][0].removeprefix("# ").strip()


def section(chapter: str, name: str = "", numbers: str = "[0-8]") -> dict[str, Any]:
    found = pages(f"{chapter}/{numbers}*")
    contents = [{"text": "Overview", "href": page} if "/00_" in page else page for page in found]
    return {"section": name or title(chapter), "contents": contents}


def contents() -> list[Any]:
    found = sorted({Path(page).parent.name for page in pages("*/*")} - {*FIRST, *LAST})
    chapters = [*FIRST, *found, "models"]
    guides = section("guides", "Guides")
    guides["contents"] += [*pages("exporting"), *pages("distributed"), *pages("gpus")]
    helpers = [{"section": title(name), "contents": pages(f"{name}/9*")} for name in chapters]
    internals = [section("internals", numbers=""), *(part for part in helpers if part["contents"])]
    return [
        *(f"docs/{name}.ipynb" for name in ("index", "start", "migrating")),
        *map(section, chapters),
        guides,
        *(f"docs/{name}.ipynb" for name in ("api", "support", "benchmarks", "building")),
        {"section": "Internals", "contents": internals},
    ]


if __name__ == "__main__":
    sidebar = {"website": {"sidebar": {"contents": contents()}}}
    (ROOT / "docs/_sidebar.yml").write_text(yaml.safe_dump(sidebar), encoding="utf-8")
