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


def test_tensors_that_no_record_lists_are_refused(tmp_path):
    model, _ = fresh()
    CHANGES["adapters"](model)
    model.save_pretrained(tmp_path)
    fresh()[0].config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"^folder must have the tensors"):
        structops.from_pretrained(Causal, tmp_path)


@each_change
def test_a_plain_model_with_a_changed_ones_configuration_loads(change, tmp_path):
    model, example = fresh("Llama")
    change(model)
    twin = type(model)(model.config).eval()
    twin.save_pretrained(tmp_path)
    loaded = structops.from_pretrained(Causal, tmp_path)
    assert run(loaded, example).equal(run(twin, example)) and not hasattr(
        loaded.config, "structops"
    )


def test_a_head_of_another_size_is_drawn_anew_or_refused(tmp_path):
    kind, options = transformers.BertForSequenceClassification, {"num_labels": 3}
    for change in ("adapters", "linear"):
        CHANGES[change](model := fresh("BERT")[0])
        moved(model).save_pretrained(tmp_path / change)
    options["ignore_mismatched_sizes"] = True
    loaded = structops.from_pretrained(kind, tmp_path / "adapters", **options)
    assert 0.01 < loaded.classifier.weight.std() < 0.03
    with pytest.raises(ValueError, match=r"got classifier\.bias missing, resized"):
        structops.from_pretrained(kind, tmp_path / "linear", **options)


def test_what_was_trained_or_merged_before_it_was_frozen_is_saved(tmp_path):
    model, base, x = (m := mlp()), copy.deepcopy(m), torch.randn(4, 6)
    structops.replace_linear(model, ["2"])
    model[3].bias.data += 1
    structops.add_butterfly_adapters(model, ["0"])
    structops.merge_adapters(moved(model))
    structops.add_butterfly_adapters(model, ["3"])
    structops.save_adapters(moved(model), tmp_path)
    structops.load_adapters(base, tmp_path)
    assert base(x).equal(model(x)) and trained_names(base) == {"3.butterfly_adapter.angles"}
    assert "3.weight" not in (tmp_path / "structops_adapters.json").read_text()


def test_a_switch_that_would_keep_a_part_of_the_last_task_is_refused(tmp_path):
    for task, heads in {"a": ["2", "3"], "b": ["3"]}.items():
        structops.save_adapters(adapted_at("0", modules_to_save=heads), tmp_path / task)
    structops.load_adapters(model := mlp(), tmp_path / "a")
    with pytest.raises(ValueError, match=r"no changes but the folder's, got one at 2\.bias"):
        structops.load_adapters(model, tmp_path / "b")


def test_adapters_remember_a_new_head_new_tokens_and_the_dtype(tmp_path):
    fresh("Llama")[0].save_pretrained(tmp_path / "base")
    kind, tokens = transformers.AutoModelForSequenceClassification, torch.tensor([[1, 41, 42]])
    model = kind.from_pretrained(tmp_path / "base", num_labels=3, dtype=torch.float64)
    model.resize_token_embeddings(43, mean_resizing=False)
    structops.add_butterfly_adapters(model, ["q_proj"])
    structops.save_adapters(moved(model), tmp_path / "task")
    loaded = structops.from_pretrained(kind, tmp_path, subfolder="task")
    assert loaded(tokens).logits.equal(model(tokens).logits)
    assert (tmp_path / "task" / "structops_adapters.safetensors").stat().st_size < 10_000
    with pytest.raises(ValueError, match=r"resize_token_embeddings\(43\)"):
        structops.load_adapters(kind.from_pretrained(tmp_path / "base"), tmp_path / "task")


def test_a_folder_with_a_model_and_adapters_loads_only_if_they_agree(tmp_path):
    model, example = fresh()
    CHANGES["adapters"](model)
    moved(model).save_pretrained(tmp_path)
    structops.save_adapters(model, tmp_path)
    assert run(structops.from_pretrained(Causal, tmp_path), example).equal(run(model, example))
    structops.save_adapters(moved(model), tmp_path)
    with pytest.raises(ValueError, match="got both"):
        structops.from_pretrained(Causal, tmp_path)


def test_the_parts_of_a_model_keep_sharing_its_configuration():
    model, _ = fresh("CLIP")
    for targets in (["q_proj"], ["fc1"]):
        structops.add_butterfly_adapters(model, targets)
        assert model.config.text_config is model.text_model.config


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
    served = offloaded(served, tmp_path / "served")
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
    run(loaded, example).sum().backward()
    ours = [p for n, p in loaded.named_parameters() if n.endswith(("angles", "weight1", "params"))]
    assert ours and all(p.grad.any() for p in ours)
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
    options |= {
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "remove_unused_columns": False,
        "label_names": ["labels"],
        "disable_tqdm": True,
    }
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


@pytest.mark.full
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
    for model in (torch.compile(models[1], backend="eager"), models[2]):
        trainer(AdapterTrainer, model, tmp_path / "again", **best).train(str(checkpoint))
    structops.save_adapters(models[0], checkpoint)
    models += [structops.from_pretrained(Causal, f) for f in (tmp_path / "run", checkpoint)]
    outputs = [run(model.eval(), example) for model in models]
    assert all(y.equal(outputs[0]) for y in outputs) and not outputs[0].allclose(run(base, example))
