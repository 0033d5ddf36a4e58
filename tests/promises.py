"""What releases have promised. Run it to record a new release."""

import hashlib
import inspect
import json
import re
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from catalogue import ADAPTED, CATALOGUE, WITH_STATISTICS, output, trained
from packaging.version import Version

import structops
from structops._cli.main import _parser
from structops.models import saving

SIGNATURES = Path(__file__).parent / "release" / "signatures.json"
CHECKPOINTS = SIGNATURES.with_name("checkpoints")
CHANGELOG = Path(__file__).parent.parent / "CHANGELOG.md"
SPACES = ["structops", "structops.nn", "structops.transforms"]
SPACES += ["structops.gp"] * bool(find_spec("gpytorch"))


def signature(function):
    """Its public parameters as Python writes them, with a `*` before each that is keyword-only."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        star = "*" if parameter.kind is parameter.KEYWORD_ONLY else ""
        if not re.match("_|(self|cls)$", parameter.name):
            words.append(f"{star} {parameter.replace(annotation=parameter.empty)}".strip())
    return words


def signatures():
    """Of every function, class, method and command that the docs show."""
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
                    if inspect.isfunction(function) and not re.match("_|.*extra_", method):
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


def changes_since(version, changelog):
    """The bullets of a changelog that stand above the heading of a `version`."""
    newer, _ = re.split(rf"^## {re.escape(version)}(?!\S)", changelog, maxsplit=1, flags=re.M)
    return bullets(newer)


def bullets(text):
    """Each outer bullet of some Markdown, with its further lines, on one line."""
    found = re.findall(r"^[-*] (.*(?:\n(?:\n* .*|[^-*#\n].*))*)", text, flags=re.M)
    return [" ".join(bullet.split()) for bullet in found]


def has_upgrade_step(bullet):
    return bool(re.search(r"\bUpgrade:\W*\w", bullet))


def names(bullet, name):
    """Whether a bullet has this name in backticks, with or without `structops.` and the like.

    A method needs its class, and a class stands for its methods too.
    """
    short = re.sub(r"^structops\.((nn|transforms|gp)\.)?", "", name)
    spans = re.findall(r"`(?:structops\.)?(?:(?:nn|transforms|gp)\.)?([^`]+)`", bullet)
    pattern = "|".join(map(re.escape, {short, short.partition(".")[0]}))
    return any(re.match(rf"({pattern})($|[( ])", span) for span in spans)


def unannounced(released, now, changes):
    """The released names that are gone or broken, and have no upgrade step among the `changes`."""
    steps = list(filter(has_upgrade_step, changes))
    return [
        name
        for name, old in released.items()
        if (name not in now or broken(old, now[name])) and not any(names(s, name) for s in steps)
    ]


def releases():
    """The format number and the version of each release, the latest last."""
    found = {tuple(file.stem.split("-")[:2]) for file in CHECKPOINTS.glob("*.pt")}
    return sorted(((int(n), version) for n, version in found), key=lambda x: Version(x[1]))


def example(name, dtype=torch.float32):
    """What a user would save of a module, with an input and its output."""
    torch.manual_seed(0)
    module, inputs = trained(name), CATALOGUE[name][1]()
    if dtype != torch.float32:
        module, inputs = module.to(dtype), (inputs[0].to(dtype), *inputs[1:])
    with torch.no_grad():
        output(module, inputs)  # which moves any running statistics
        return module.state_dict(), inputs, output(module.eval(), inputs)


def adapted():
    """A model with adapters, whose own weights are the same in every release."""
    model = CATALOGUE[ADAPTED][0]()
    with torch.no_grad():
        for parameter in (model[0].weight, model[0].bias):
            parameter.copy_(torch.arange(parameter.numel()).cos().view_as(parameter))
    return model


def unconverted():
    """Models for `replace_activations`, each with an input and the call's options."""
    nn, twice = torch.nn, torch.nn.ReLU()
    mixed = nn.Linear(4, 5), nn.Mish(), nn.ReLU6(), nn.Linear(5, 3), nn.Tanh()
    return {
        "two widths": ([nn.Conv1d(3, 4, 1), twice, nn.Conv1d(4, 6, 1), twice], (2, 3, 5), {}),
        "tokens": ([nn.Linear(4, 6), nn.GELU()], (2, 5, 4), {}),
        "as many tokens as features": ([nn.Linear(4, 5), nn.SiLU()], (2, 5, 4), {}),
        "given dim": ([nn.Linear(4, 5), nn.GELU()], (2, 5, 4), {"dim": -1, "num_pieces": 8}),
        "other kinds": (mixed, (2, 4), {}),
    }


def converted(name):
    """One of them after the call, and its input."""
    layers, shape, options = unconverted()[name]
    model, x = torch.nn.Sequential(*layers), 3 * torch.randn(shape)
    structops.replace_activations(model, x, **options)
    return model, x


def converted_example(name):
    torch.manual_seed(0)
    model, x = converted(name)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.rand_like(parameter) / 4
        return model.state_dict(), (x,), model(x)


def folders_example():
    """A model with every kind of change, and the files of each way to save it, beside its base."""
    import transformers

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8}
    sizes |= {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12}
    config = transformers.BertConfig(initializer_range=0.5, **sizes)
    model, tokens = transformers.BertForSequenceClassification(config), torch.randint(11, (2, 5))
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        root = Path(scratch)
        model.eval().save_pretrained(root / "base")
        model.name_or_path = "base"
        structops.add_butterfly_adapters(model, ["query"], modules_to_save=["classifier"])
        structops.replace_linear(model, ["value"])
        structops.add_hadamard_rotations(model, ["output.dense"])
        structops.replace_activations(model, tokens)
        for parameter in model.parameters():
            parameter += parameter.requires_grad * torch.rand_like(parameter) / 4
        model.save_pretrained(root / "whole")
        structops.save_adapters(model, root / "adapters")
        saving.write(model, root / "trainer", saving.CHECKPOINT)
        files = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in root.glob("*/*")}
        return model.state_dict(), (tokens,), model(tokens).logits, files


def examples():
    """The contents of a release's files, by how their names end."""
    torch.manual_seed(0)
    model, inputs = adapted(), CATALOGUE[ADAPTED][1]()
    angles = {k: torch.rand_like(x) for k, x in structops.adapter_state_dict(model).items()}
    structops.load_adapter_state_dict(model, angles)
    adapters = structops.adapter_state_dict(model), inputs, output(model, inputs).detach()
    return {
        "": {name: example(name) for name in CATALOGUE},
        "-bfloat16": {name: example(name, torch.bfloat16) for name in WITH_STATISTICS},
        "-activations": {name: converted_example(name) for name in unconverted()},
        "-adapters": {ADAPTED: adapters},
        "-folders": {"BERT": folders_example()},
    }


def same_layouts(file, entries):
    """Whether the states in a file have the keys, shapes and dtypes of these."""

    def layout(entry):
        return {key: (x.shape, x.dtype) for key, x in entry[0].items()}

    saved = torch.load(file, weights_only=True) if file.exists() else {}
    return all(layout(saved[name]) == layout(entries[name]) for name in saved.keys() & entries)


def checksum(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def record():
    """Makes this version the last release."""
    version, (number, last), now = structops.__version__, releases()[-1], signatures()
    if Version(version) <= Version(last):
        sys.exit(f"The version must be above the last release's, {last}, got {version}.")
    changes = changes_since(last, CHANGELOG.read_text(encoding="utf-8"))
    if missing := unannounced(json.loads(SIGNATURES.read_text()), now, changes):
        sys.exit(f"CHANGELOG.md needs an upgrade step for {', '.join(missing)}.")
    files = examples()
    number += not all(
        same_layouts(CHECKPOINTS / f"{number}-{last}{end}.pt", entries)
        for end, entries in files.items()
    )
    for end, entries in files.items():
        torch.save(entries, file := CHECKPOINTS / f"{number}-{version}{end}.pt")
        print(f'"{file.name}": "{checksum(file)}",')
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(now.items())]
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
