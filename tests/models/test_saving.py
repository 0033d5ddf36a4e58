"""Adapter folders, `from_pretrained`, dispatched models and `Trainer`."""

import copy
import json

import pytest
import torch
from architectures import pretrained, run, tokens
from support import assert_agree, python
from torch import nn
from vision import transformers

import structops
from structops.trainer import AdapterTrainer

accelerate = pytest.importorskip("accelerate")
Causal = transformers.AutoModelForCausalLM
CHANGES = {
    "adapters": lambda model: structops.add_butterfly_adapters(model, "all-linear"),
    "linear": lambda model: structops.replace_linear(model, "all-linear"),
    "activations": lambda model: structops.replace_activations(model, tokens()),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


def fresh(name="GPT-2"):
    model, example = pretrained(name)
    return copy.deepcopy(model), example


def moved(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith(("angles", "weight1", "params")):
            parameter.data += torch.randn_like(parameter) / 9
    return model


def trained_names(model):
    return {name for name, p in model.named_parameters() if p.requires_grad}


def test_a_head_and_a_thawed_norm_are_saved_and_tasks_can_be_switched(tmp_path):
    (model, example), (served, _), expected = fresh("BERT"), fresh("BERT"), {}
    structops.add_butterfly_adapters(model, ["query"], modules_to_save=["classifier"])
    model.bert.embeddings.LayerNorm.requires_grad_()
    for task in "ab":
        for name in trained_names(model):
            nn.init.normal_(model.get_parameter(name))
        expected[task] = run(model, example)
        structops.save_adapters(torch.compile(model), tmp_path / task)
    for task in "aba":
        structops.load_adapters(served, str(tmp_path / task))
        assert run(served, example).equal(expected[task])
    assert trained_names(served) == trained_names(model)
    assert sum(file.stat().st_size for file in (tmp_path / "a").iterdir()) < 3000


def mlp(inputs=6, outputs=3, activation=nn.GELU):
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, 8), nn.Linear(8, outputs))


def adapted_at(*targets, **options):
    model = mlp()
    structops.add_butterfly_adapters(model, targets, **options)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(inputs=7),
        lambda: mlp(outputs=4),
        lambda: mlp(activation=nn.Sigmoid),
        lambda: mlp()[:3],
        lambda: mlp()[:2],
        lambda: mlp().to("meta"),
        lambda: adapted_at("0", nblocks=2),
        lambda: adapted_at("3"),
    ],
)
def test_a_mismatch_changes_nothing(build, tmp_path):
    model, other = mlp(), build()
    structops.replace_linear(model, ["2"])
    structops.replace_activations(model, torch.randn(2, 6))
    structops.add_butterfly_adapters(model, ["0"], modules_to_save=["3"])
    structops.save_adapters(moved(model), tmp_path)
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match=r"^(model|folder)\S* must .* got "):
        structops.load_adapters(other, tmp_path)
    assert repr(other) == repr(before) and trained_names(other) == trained_names(before)
    torch.testing.assert_close(other.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_bad_folders_and_models(tmp_path):
    with pytest.raises(ValueError, match=r"^model must have adapters"):
        structops.save_adapters(mlp(), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"^folder must hold"):
        structops.load_adapters(mlp(), tmp_path)
    structops.save_adapters(adapted_at("0"), tmp_path)
    with pytest.raises(ValueError, match=r"^folder must name a base model"):
        structops.from_pretrained(Causal, tmp_path)
    with pytest.raises(TypeError, match=r"^model_class must"):
        structops.from_pretrained(tmp_path, Causal)
    fresh()[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"^folder must hold a model or adapters, got both"):
        structops.from_pretrained(Causal, tmp_path)
    [file] = tmp_path.glob("structops*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="format 1, got 2"):
        structops.load_adapters(mlp(), tmp_path)


@each_change
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_loaded_model_is_the_same_and_saves_again(change, dtype, tmp_path):
    model, example = fresh()
    change(model.to(dtype))
    loaded = moved(model)
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder, max_shard_size="10KB")
        for options in ({}, {"attn_implementation": "eager"}):
            with pytest.raises(ValueError, match=r"structops\.from_pretrained"):
                Causal.from_pretrained(folder, **options)
        loaded = structops.from_pretrained(Causal, folder)
        assert run(loaded, example).equal(run(model, example))
        assert trained_names(loaded) == trained_names(model) and not loaded.is_quantized


@pytest.mark.full
def test_plain_loading_fails_without_structops(tmp_path):
    model, _ = fresh()
    CHANGES["adapters"](model)
    model.save_pretrained(tmp_path)
    code = f"""
import sys, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
except ValueError as error:
    print("structops" in sys.modules, "structops.from_pretrained" in str(error))
"""
    assert python("-c", code).stdout == "False True\n"


def test_a_merged_model_is_a_plain_one_and_so_is_one_that_shared_its_configuration(tmp_path):
    model, example = fresh()
    twin = type(model)(model.config).eval()
    CHANGES["adapters"](model)
    twin.save_pretrained(tmp_path / "twin")
    structops.merge_adapters(moved(model))
    model.save_pretrained(tmp_path / "merged")
    for name, each in {"twin": twin, "merged": model}.items():
        for load in (Causal.from_pretrained, lambda f: structops.from_pretrained(Causal, f)):
            assert run(load(tmp_path / name), example).equal(run(each, example))


def test_a_change_to_one_block_is_saved_and_loads_with_any_head(tmp_path):
    model, example = fresh("BERT")
    structops.replace_linear(model.bert.encoder.layer[0].output, ["dense"])
    structops.add_butterfly_adapters(model.bert, ["query"])
    moved(model).save_pretrained(tmp_path / "head")
    model.bert.save_pretrained(tmp_path / "body")
    structops.from_pretrained(transformers.AutoModel, tmp_path / "head").save_pretrained(tmp_path)
    for folder in (tmp_path / "head", tmp_path / "body", tmp_path):
        for kind in (transformers.BertModel, transformers.BertForQuestionAnswering):
            loaded = structops.from_pretrained(kind, folder)
            assert run(loaded.base_model, example).equal(run(model.bert, example))
    assert len(trained_names(loaded)) == 3  # the adapter, and the new head


def test_tensors_and_a_record_that_disagree_are_refused(tmp_path):
    model, _ = fresh()
    CHANGES["adapters"](model)
    type(model)(model.config).save_pretrained(tmp_path / "no tensors")
    model.save_pretrained(tmp_path / "no record")
    fresh()[0].config.save_pretrained(tmp_path / "no record")
    for folder in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"^folder must have the tensors"):
            structops.from_pretrained(Causal, folder)


def offloaded(model, folder, load=Causal.from_pretrained):
    model.save_pretrained(folder / "base")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    return load(folder / "base", device_map=places, offload_folder=folder / "offload")


@each_change
@pytest.mark.parametrize("how", ["hooked", "offloaded"])
def test_a_dispatched_model_is_changed_like_any_other(change, how, tmp_path):
    (model, example), (plain, _), (served, _) = (fresh("Llama") for _ in range(3))
    if how == "hooked":
        model = accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    else:
        model = offloaded(model, tmp_path)
    assert list(change(model)) == list(change(plain))
    for each in (model, plain):
        run(moved(each), example).square().sum().backward()
    assert_agree(run(model, example), run(plain, example), 1e-6)
    for name, parameter in model.named_parameters():
        if name.endswith(("angles", "weight1", "params")):
            assert_agree(parameter.grad, plain.get_parameter(name).grad, 1e-5)
    structops.save_adapters(model, tmp_path / "adapters")
    structops.load_adapters(served, tmp_path / "adapters")
    model.save_pretrained(tmp_path / "whole")
    structops.merge_adapters(model)
    for each in (served, model, structops.from_pretrained(Causal, tmp_path / "whole")):
        assert_agree(run(each, example), run(plain, example), 1e-5)


@each_change
def test_a_changed_model_is_dispatched_like_any_other(change, tmp_path):
    model, example = fresh("Llama")
    change(model)
    expected = run(moved(model), example)
    loaded = offloaded(model, tmp_path, lambda f, **k: structops.from_pretrained(Causal, f, **k))
    accelerate.cpu_offload(model, "cpu")
    assert_agree([run(loaded, example), run(model, example)], [expected] * 2, 1e-6)


def test_accelerate_moves_the_stored_weight():
    model, x = moved(adapted_at("0")), torch.randn(2, 6)
    expected = model(x)
    accelerate.utils.set_module_tensor_to_device(model, "0.weight", "cpu:1")
    assert model(x).equal(expected) and len(trained_names(model)) == 1


def trainer(kind, model, folder, **options):
    rows = torch.randint(1, 40, (8, 7), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, **options}
    options |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **options)
    return kind(model, arguments, train_dataset=data, eval_dataset=data)


@each_change
def test_trainer_saves_a_model_that_loads_and_trains_on(change, tmp_path):
    model, example = fresh()
    change(model)
    first = trainer(transformers.Trainer, model, tmp_path, gradient_checkpointing=True)
    first.train()
    first.save_model(tmp_path / "saved")
    loaded, before = (
        structops.from_pretrained(Causal, tmp_path / "saved"),
        run(model.eval(), example),
    )
    assert run(loaded, example).equal(before) and not before.allclose(run(*fresh()))
    trainer(transformers.Trainer, loaded, tmp_path).train()
    assert not run(loaded.eval(), example).allclose(before)


def test_small_checkpoints_resume_exactly(tmp_path):
    base, example = fresh()
    base.save_pretrained(tmp_path / "base")
    models = [Causal.from_pretrained(tmp_path / "base") for _ in range(2)]
    for model in models:
        structops.add_butterfly_adapters(model, ["c_fc"], modules_to_save=["ln_f"])
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    whole = trainer(AdapterTrainer, models[0], tmp_path / "run", **best)
    whole.train()
    whole.save_model()
    checkpoint = tmp_path / "run" / "checkpoint-2"
    assert (checkpoint / "model.safetensors").stat().st_size < 1000
    with pytest.raises(ValueError, match=r"structops\.from_pretrained"):
        Causal.from_pretrained(checkpoint)
    models.append(structops.from_pretrained(Causal, checkpoint))
    for model in models[1:]:
        trainer(AdapterTrainer, model, tmp_path / "again", **best).train(str(checkpoint))
    models.append(structops.from_pretrained(Causal, tmp_path / "run"))
    outputs = [run(model.eval(), example) for model in models]
    assert all(y.equal(outputs[0]) for y in outputs) and not outputs[0].allclose(run(base, example))
