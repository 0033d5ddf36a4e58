"""What releases have promised. Run it to record new names and modules; old ones stay."""

import inspect
import json
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from catalogue import CATALOGUE, output, trained

import structops
from structops.tools.cli import _parser

SIGNATURES = Path(__file__).parent / "release" / "signatures.json"
CHECKPOINTS = SIGNATURES.with_name("checkpoints")
SPACES = ["structops", "structops.nn", "structops.transforms"]
SPACES += ["structops.gp"] * bool(find_spec("gpytorch"))


def signature(function):
    """Its parameters as Python writes them, with a `*` before each that is keyword-only."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        star = "*" if parameter.kind is parameter.KEYWORD_ONLY else ""
        if parameter.name not in ("self", "cls"):
            words.append(f"{star} {parameter.replace(annotation=parameter.empty)}".strip())
    return words


def signatures():
    """Of every public function, class, method and command."""
    found = {}
    for space in map(import_module, SPACES):
        for name in space.__all__:
            thing, name = getattr(space, name), f"{space.__name__}.{name}"
            if callable(thing):
                found[name] = signature(thing)
            for base in getattr(thing, "__mro__", ())[::-1]:
                ours = base.__module__.startswith("structops")
                for method, function in vars(base).items() if ours else ():
                    function = getattr(function, "__func__", function)
                    if inspect.isfunction(function) and not method.startswith("_"):
                        found[f"{name}.{method}"] = signature(function)
    [commands] = [action.choices for action in _parser()._actions if action.choices]
    for name, command in commands.items():
        flags = [(action.option_strings or [action.dest])[-1] for action in command._actions]
        words = [f"* {flag}=" if flag.startswith("-") else f"{flag}=" for flag in flags]
        found[f"structops {name}"] = sorted(words, key=lambda word: word.startswith("*"))
    return found


def broken(old, new):
    """Whether some call that suits the `old` signature would fail or mean something else."""
    positional = [word for word in old if not word.startswith("*")]
    required = [word for word in new if "=" not in word and not word.startswith("**")]
    keywords = [word for word in old if word not in positional]
    still = all(word in new or word.removeprefix("* ") in new for word in keywords)
    return new[: len(positional)] != positional or not still or not set(required) <= set(old)


def record():
    old = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    new = {k: v for k, v in signatures().items() if k not in old or not broken(old[k], v)}
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted((old | new).items())]
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    known = {
        name for file in CHECKPOINTS.glob("*.pt") for name in torch.load(file, weights_only=True)
    }
    saved = {}
    for name in [name for name in CATALOGUE if name not in known]:
        torch.manual_seed(0)
        module, inputs = trained(name), CATALOGUE[name][1]()
        with torch.no_grad():
            output(module, inputs)  # which moves any running statistics
            saved[name] = dict(module.state_dict()), inputs, output(module.eval(), inputs)
    if saved:
        CHECKPOINTS.mkdir(exist_ok=True)
        count = len(list(CHECKPOINTS.glob("*.pt")))
        torch.save(saved, CHECKPOINTS / f"{count + 1}-{structops.__version__}.pt")


if __name__ == "__main__":
    record()
