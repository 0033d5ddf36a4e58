"""Checks the rendered site: links, mathematics, outputs, remote assets, and the reference."""

import gc
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup

import structops.gp

TEX = re.compile(r"\$\S[^$]*\$|\\[a-zA-Z]{2,}")
TROUBLE = re.compile(r"Traceback \(most recent|\w*Warning:")
ASSETS = "[src], link[href], object[data]"
REMOTE_STYLE = re.compile(r"""(?:url\(|@import)\s*["']?(?:https?:)?//[^\s"')]*""")


@cache  # every page repeats the sidebar's links
def resolved(folder: Path, link: str) -> Path:
    return (folder / unquote(link).lstrip("/")).resolve()


def broken_links(
    site: Path, path: Path, page: BeautifulSoup, anchors: dict[Path, set[str]]
) -> Iterator[str]:
    for tag in page.select(f"a[href], {ASSETS}"):
        link = tag.get("href") or tag.get("src") or tag.get("data") or ""
        url = urlsplit(link)
        if url.netloc and tag.name != "a":
            yield f"remote asset {link}"
        if url.scheme or url.netloc:
            continue
        folder = site if url.path.startswith("/") else path.parent
        target = resolved(folder, url.path) if url.path else path
        anchor = unquote(url.fragment)
        if not target.exists() or target.suffix == ".ipynb":
            yield f"broken link {link}"
        elif anchor and target in anchors and anchor not in anchors[target]:
            yield f"broken anchor {link}"


def bad_text(page: BeautifulSoup) -> Iterator[str]:
    for output in page.select(".cell-output"):
        yield from (f"{found} in an output" for found in TROUBLE.findall(output.text))
    for text in page.find_all(string=TEX):
        if not text.find_parent(["code", "pre", "script", "style", "math"]):
            yield f"raw TeX {text.strip()[:60]}"


def missing_names(reference: BeautifulSoup) -> Iterator[str]:
    text = reference.text
    for space in (structops, structops.nn, structops.transforms, structops.gp):
        for name in space.__all__:
            if callable(getattr(space, name)) and f"{space.__name__}.{name}(" not in text:
                yield f"no entry for {space.__name__}.{name}"


def faults(site: Path) -> Iterator[str]:
    """A line for each thing that is wrong with the site in this folder."""
    site = site.resolve()
    pages = {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in site.rglob("*.html")}
    anchors = {path: {tag["id"] for tag in page.find_all(id=True)} for path, page in pages.items()}
    for path, page in pages.items():
        found = [*broken_links(site, path, page, anchors), *bad_text(page)]
        yield from (f"{path.relative_to(site)}: {fault}" for fault in found)
    for path in [*pages, *site.rglob("*.css")]:
        for found in REMOTE_STYLE.findall(path.read_text(encoding="utf-8")):
            yield f"{path.relative_to(site)}: remote asset {found}"
    reference = pages.get(site / "docs/api.html", BeautifulSoup("", "html.parser"))
    yield from (f"docs/api.html: {fault}" for fault in missing_names(reference))


if __name__ == "__main__":
    gc.disable()  # every page is kept to the end
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
