"""Runs the notebooks, and writes them with their outputs to docs/ for Quarto to render.

Notebooks are stored without outputs, and nbdev's own Quarto filter both expects outputs and drops
exported cells, which here are the derivations. With --readme, writes README.md from the home page.
"""

import ast
import base64
import gc
import multiprocessing.connection
import multiprocessing.context
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
import torch
import yaml
from execnb.shell import CaptureShell
from nbdev.config import get_config

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS, PAGES = ROOT / "nbs", ROOT / "docs"
DIRECTIVE = re.compile(r"^#\s*\| *([\w-]+)(:?).*\n?", re.MULTILINE)
# Starting a process polls all others. If two threads read one's exit code, the second gets 255.
EXIT_CODES = threading.Lock()
SLOW_IMPORTS = "torch._dynamo gpytorch matplotlib.pyplot execnb.shell nbdev.config nbformat yaml"


def only_imports(source: str) -> bool:
    return all(isinstance(node, (ast.Import, ast.ImportFrom)) for node in ast.parse(source).body)


def executed(path: Path, cuda: bool = False) -> list[nbformat.NotebookNode]:
    """The cells that readers see, with their outputs, and without nbdev's directives."""
    skipped = set(get_config().tst_flags.split()) - ({"cuda"} if cuda else set())
    os.chdir(path.parent)
    shell, cells = CaptureShell(path), []
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            directives = {name for name, _ in DIRECTIVE.findall(cell.source)}
            if not directives & skipped:
                outputs = shell.run(cell.source)
                if shell.exc:
                    raise RuntimeError(f"in {path}:\n{cell.source}") from shell.exc
                # Build notices are not for readers. A warning stays, and fails the site's check.
                shown = [o for o in outputs if o.get("name") != "stderr" or "Warning:" in str(o)]
                cell.outputs = nbformat.from_dict(shown)
            if directives & {"hide", "default_exp"}:
                continue
            # Quarto's options have a colon, and nbdev's directives have none.
            cell.source = DIRECTIVE.sub(lambda match: match[0] if match[2] else "", cell.source)
            if "export" in directives and only_imports(cell.source):
                cell.source = f"#| code-fold: true\n#| code-summary: Imports\n{cell.source}"
            elif "exporti" in directives:
                cell.source = f"#| code-fold: true\n{cell.source}"
        cells.append(cell)
    return cells


def write_page(path: Path) -> None:
    gc.freeze()  # or each collection would go through all that was imported
    first, *cells = executed(path, torch.cuda.is_available())
    title, description = re.fullmatch(r"# (.+)\n+> (.+)", first.source).groups()
    front = yaml.safe_dump({"title": title, "description": description}, allow_unicode=True)
    page = nbformat.read(path, as_version=4)
    page.cells = [nbformat.v4.new_raw_cell(f"---\n{front}---"), *cells]
    target = PAGES / path.relative_to(NOTEBOOKS)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(nbformat.v4.writes(page), encoding="utf-8")


def as_markdown(output: nbformat.NotebookNode) -> str:
    """An output of the home page. Its one figure becomes a file."""
    if "image/png" not in output:
        return "".join(output["text/markdown"])
    (NOTEBOOKS / "index.png").write_bytes(base64.b64decode("".join(output["image/png"])))
    return "![A bar for each job's speed-up, as listed under Speed](nbs/index.png)"


def write_readme() -> None:
    blocks = ["<!-- Generated from nbs/index.ipynb by `make export`. Edit that file. -->"]
    for cell in executed(NOTEBOOKS / "index.ipynb"):
        if cell.cell_type == "markdown":
            blocks.append(cell.source)
        elif "#| echo: false" in cell.source:
            blocks += [as_markdown(output.data) for output in cell.outputs]
        else:
            blocks.append(f"```python\n{cell.source}\n```")
    text = re.sub(r"\]\(([\w/]+\.ipynb)", r"](nbs/\1", "\n\n".join(blocks))
    (ROOT / "README.md").write_text(text + "\n", encoding="utf-8")


def in_own_process(context: multiprocessing.context.ForkServerContext, path: Path) -> None:
    print(f"running {path.relative_to(ROOT)}", flush=True)
    process = context.Process(target=write_page, args=(path,))
    with EXIT_CODES:
        process.start()
    multiprocessing.connection.wait([process.sentinel])
    with EXIT_CODES:
        process.join()
    if process.exitcode != 0:
        raise RuntimeError(f"{path.relative_to(ROOT)} failed with exit code {process.exitcode}")


def write_all_pages() -> None:
    """Each notebook has a process of its own, forked from one that has the slow imports."""
    shutil.rmtree(PAGES, ignore_errors=True)
    paths = [path for path in NOTEBOOKS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS.split())
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(partial(in_own_process, context), sorted(paths)))


if __name__ == "__main__":
    if sys.argv[1:] == ["--readme"]:
        write_readme()
    elif sys.argv[1:]:
        write_page(Path(sys.argv[1]).resolve())
    elif "NOTEBOOKS_HAVE_RUN" not in os.environ:  # as they have when make calls Quarto
        write_all_pages()
