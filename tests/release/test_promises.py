"""Programs that follow the last release's docs keep working, and what any release saved opens."""

import json
import re
import shutil
from importlib import import_module

import promises
import pytest
import torch
from catalogue import ADAPTED, CATALOGUE, output
from promises import CHECKPOINTS, SIGNATURES, SPACES, broken, changes_since, releases, unannounced
from support import assert_agree

import structops

CHECKSUMS = {
    "1-0.1.0-activations.pt": "ad60cf944e07158a",
    "1-0.1.0-adapters.pt": "4baf109df6057515",
    "1-0.1.0-bfloat16.pt": "9732234be362492d",
    "1-0.1.0.pt": "1aff192da7e3d3df",
    "2-0.2.0-activations.pt": "71c153db0edf37ff",
    "2-0.2.0-adapters.pt": "e7fd2fd588560482",
    "2-0.2.0-bfloat16.pt": "2c3a257793b7b618",
    "2-0.2.0-folders.pt": "937bc2fa49ad5799",
    "2-0.2.0.pt": "ee421b5967ad3391",
}
MIGRATED = {(1, "SampledOutput", "edges")}  # a format, a module and a key that loading converts
CHANGELOG = promises.CHANGELOG.read_text(encoding="utf-8")
SAVED = [
    pytest.param(int(file.name.partition("-")[0]), name, *entry, id=f"{file.stem}-{name}")
    for file in sorted(CHECKPOINTS.glob("*.pt"))
    if not file.stem.endswith(("-activations", "-adapters", "-folders"))
    for name, entry in torch.load(file, weights_only=True).items()
]


def test_the_version_is_recorded():
    assert releases()[-1][1] == structops.__version__, "run `python tests/promises.py`"
    assert f"## {structops.__version__}" in CHANGELOG


def test_a_documented_name_breaks_only_with_an_upgrade_step():
    released = json.loads(SIGNATURES.read_text())
    if "structops.gp" not in SPACES:
        released = {k: v for k, v in released.items() if not k.startswith("structops.gp.")}
    changes = changes_since(releases()[-1][1], CHANGELOG)
    assert not unannounced(released, promises.signatures(), changes), "say so in CHANGELOG.md"


def test_each_changed_behaviour_has_an_upgrade_step():
    sections = re.findall(r"^### Changed$(.*?)(?=^###? |\Z)", CHANGELOG, flags=re.M | re.S)
    assert sections
    changes = [bullet for section in sections for bullet in promises.bullets(section)]
    assert not [bullet for bullet in changes if not promises.has_upgrade_step(bullet)]


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (["x", "n=1", "* eps=0", "* more=0"], False),
        (["x", "n=1", "more=0", "eps=0"], False),
        (["y", "n=1", "* eps=0"], True),
        (["x", "n=2", "* eps=0"], True),
        (["x", "* n=1", "* eps=0"], True),
        (["x", "more=0", "n=1", "* eps=0"], True),
        (["x", "n=1"], True),
        (["x", "n=1", "* eps=0", "* more"], True),
    ],
)
def test_what_counts_as_a_break(new, breaks):
    assert broken(["x", "n=1", "* eps=0"], new) == breaks


@pytest.mark.parametrize("now", [{}, {"structops.nn.Layer.fit": ["n=2"]}], ids=["gone", "changed"])
@pytest.mark.parametrize(
    ("text", "announces"),
    [
        ("- `Layer.fit` takes two steps. Upgrade: pass `n=1`.", True),
        ("- `structops.nn.Layer.fit(n)` takes\n  two steps.\n\n  **Upgrade:** pass `n=1`.", True),
        ("- `nn.Layer` fits in two steps. Upgrade: pass `n=1`.", True),
        ("- `Layer.fit` takes two steps.", False),
        ("- `Layer.fit` takes two steps. Upgrade:", False),
        ("- `Layer.fit` takes two steps.\n- `other` too. Upgrade: pass `n=1`.", False),
        ("- Layer.fit, `fit`, `Layer.fitted` and `Layers` differ. Upgrade: pass `n=1`.", False),
        ("## 0.1.0\n\n- `Layer.fit` takes two steps. Upgrade: pass `n=1`.", False),
    ],
)
def test_what_counts_as_an_upgrade_step(text, announces, now):
    changes = changes_since("0.1.0", f"## Unreleased\n\n### Changed\n\n{text}\n\n## 0.1.0\n")
    missing = unannounced({"structops.nn.Layer.fit": ["n=1"]}, now, changes)
    assert missing == ([] if announces else ["structops.nn.Layer.fit"])


def test_every_module_is_in_the_catalogue():
    things = [getattr(s, name) for s in map(import_module, SPACES) for name in s.__all__]
    modules = {t.__name__ for t in things if isinstance(t, type) and issubclass(t, torch.nn.Module)}
    assert modules == {name.partition(",")[0] for name in CATALOGUE}, "give it a ModuleRow"


def test_released_files_are_never_rewritten():
    assert {file.name: promises.checksum(file) for file in CHECKPOINTS.iterdir()} == CHECKSUMS


@pytest.mark.parametrize(("number", "name", "state", "inputs", "expected"), SAVED)
def test_a_released_checkpoint_loads_whole_and_gives_its_output(
    number, name, state, inputs, expected, each_backend
):
    if name.startswith("Grid"):
        pytest.importorskip("gpytorch")
    module, half = CATALOGUE[name][0]().eval(), expected.dtype == torch.bfloat16
    (module.bfloat16() if half else module).load_state_dict(state)
    loaded = module.state_dict()
    for key, value in state.items():
        if (number, name, key) not in MIGRATED:
            torch.testing.assert_close(loaded[key], value, rtol=0, atol=0, check_dtype=False)
    # Its eigenvalues are 0.4% apart, so the saved output is itself 2e-5 from float64's.
    tolerance = 5e-5 if name == "PCADenoise" else 1e-5
    assert_agree(output(module, inputs), expected, 2**-7 if half else tolerance)


@pytest.mark.parametrize("file", sorted(CHECKPOINTS.glob("*-adapters.pt")), ids=lambda f: f.stem)
def test_a_released_adapter_file_loads_whole_and_gives_its_output(file, each_backend):
    (state, inputs, expected), model = (
        torch.load(file, weights_only=True)[ADAPTED],
        promises.adapted(),
    )
    structops.load_adapter_state_dict(model, state)
    torch.testing.assert_close(structops.adapter_state_dict(model), state, rtol=0, atol=0)
    assert_agree(output(model, inputs), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:structops loads .* along dim 1")
@pytest.mark.parametrize("name", promises.unconverted())
@pytest.mark.parametrize("file", sorted(CHECKPOINTS.glob("*-activations.pt")), ids=lambda f: f.stem)
def test_a_released_checkpoint_of_converted_activations_gives_its_output(file, name, tmp_path):
    state, inputs, expected = torch.load(file, weights_only=True)[name]
    model, again = promises.converted(name)[0], promises.converted(name)[0]
    model.load_state_dict(dict(state))  # as from safetensors, which keeps no metadata
    assert all(model.state_dict()[key].equal(value) for key, value in state.items())
    trained = {
        name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad
    }
    assert trained == state.keys() - {key for key in state if key.endswith("_extra_state")}
    again.load_state_dict(model.state_dict())
    base = torch.nn.Sequential(*promises.unconverted()[name][0])
    structops.save_adapters(model, tmp_path)
    structops.load_adapters(base, tmp_path)
    assert_agree([each(*inputs) for each in (model, again, base)], [expected] * 3, 1e-6)


@pytest.mark.parametrize("folder", ["whole", "adapters", "trainer"])
@pytest.mark.parametrize("file", sorted(CHECKPOINTS.glob("*-folders.pt")), ids=lambda f: f.stem)
def test_a_released_folder_loads_whole_and_gives_its_output(file, folder, tmp_path, monkeypatch):
    kind = pytest.importorskip("transformers").BertForSequenceClassification
    state, inputs, expected, files = torch.load(file, weights_only=True)["BERT"]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)  # where the adapters name their base
    model = structops.from_pretrained(kind, folder)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=1e-6)
    assert_agree(model(*inputs).logits, expected, 1e-5)


@pytest.mark.full
def test_recording_a_release(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    folder = shutil.copytree(CHECKPOINTS, tmp_path / "checkpoints")
    signatures, changelog = tmp_path / "signatures.json", tmp_path / "CHANGELOG.md"
    for name, path in {
        "CHECKPOINTS": folder,
        "SIGNATURES": signatures,
        "CHANGELOG": changelog,
    }.items():
        monkeypatch.setattr(promises, name, path)

    def release(version, text=""):
        changelog.write_text(f"## {version}\n\n{text}\n\n## {releases()[-1][1]}\n")
        monkeypatch.setattr(structops, "__version__", version)
        promises.record()
        return releases()[-1][0]

    signatures.write_text('{"structops.gone": []}')
    with pytest.raises(SystemExit, match=r"upgrade step for structops\.gone"):
        release("99.9")
    number = release("99.9", "- `gone` is gone. Upgrade: do without.")
    assert json.loads(signatures.read_text()) == promises.signatures()
    assert release("99.10") == number
    with pytest.raises(SystemExit, match="must be above"):
        release("99.10")
    monkeypatch.setitem(CATALOGUE, "Monarch", CATALOGUE["Butterfly"])
    assert release("100") == number + 1
    assert {name: promises.checksum(folder / name) for name in CHECKSUMS} == CHECKSUMS
