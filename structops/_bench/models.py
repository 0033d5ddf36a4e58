"""Adapters in pretrained models, against `peft`'s.

The models have the architectures of DistilGPT-2 and T5-small and random weights, so nothing is
downloaded. Without `transformers` and `peft` there are no cases.
"""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import structops
from structops._bench.case import Case, Contenders

_ADAPTED = ["c_attn", "c_fc"]


def _training_step(model: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """The language-model loss, its backward, and AdamW."""
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def step() -> Tensor:
        optimiser.zero_grad()
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        return loss

    return step


def _fine_tuning(device: str) -> Contenders:
    """A training step under each method.

    LoRA has rank 8. OFT has blocks of 32, RoAd one angle for each pair of outputs, and BOFT blocks
    of 8 and two factors. These three need the layers converted to `nn.Linear`.
    """
    transformers, peft = import_module("transformers"), import_module("peft")
    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    ours, lora, linear = (transformers.GPT2LMHeadModel(config).to(device) for _ in range(3))
    for name in structops.add_butterfly_adapters(ours, _ADAPTED):
        inputs, outputs = linear.get_submodule(name).weight.shape
        linear.set_submodule(name, nn.Linear(inputs, outputs, device=device))
    # If BOFT cannot build its CUDA extension, it warns, and leaves CXX changed.
    with warnings.catch_warnings(), mock.patch.dict("os.environ"):
        warnings.simplefilter("ignore")
        low_rank = peft.LoraConfig(r=8, target_modules=_ADAPTED, fan_in_fan_out=True)
        models = {"structops": ours, "LoRA": peft.get_peft_model(lora, low_rank)}
        for name, method in {
            "OFT": partial(peft.OFTConfig, oft_block_size=32),
            "RoAd": peft.RoadConfig,
            "BOFT": partial(peft.BOFTConfig, boft_block_size=8, boft_n_butterfly_factor=2),
        }.items():
            models[name] = peft.get_peft_model(
                copy.deepcopy(linear), method(target_modules=_ADAPTED)
            )
    tokens = torch.randint(config.vocab_size, (2, 128), device=device)
    return {name: _training_step(model, tokens) for name, model in models.items()}


def _t5(device: str) -> Contenders:
    transformers, peft = import_module("transformers"), import_module("peft")
    merged = transformers.T5ForConditionalGeneration(transformers.T5Config()).to(device).eval()
    ours, lora = copy.deepcopy(merged), copy.deepcopy(merged)
    structops.add_butterfly_adapters(ours, ["wo"])
    peft.get_peft_model(lora, peft.LoraConfig(r=8, target_modules=["wo"])).eval()
    tokens = torch.randint(1000, (1, 16), device=device)
    models = {"structops": ours, "LoRA": lora, "merged": merged}
    run = torch.no_grad()(lambda model: model(tokens, decoder_input_ids=tokens[:, :1]).logits)
    return {name: partial(run, model) for name, model in models.items()}


def _reading(device: str) -> Contenders:
    model = nn.Sequential(layer := nn.Linear(2048, 512, device=device))
    structops.add_butterfly_adapters(model, ["0"])
    return {"structops": lambda: layer.weight, "computed": lambda: layer.weight.clone()}


def cases(device: str) -> list[Case]:
    """They are slow, and take fewer rounds."""
    if not (find_spec("transformers") and find_spec("peft")):
        return []
    case = partial(Case, device=device, rounds=14)
    return [
        case(
            "DistilGPT-2, a training step",
            "2 × 128 tokens",
            partial(_fine_tuning, device),
            headline=device == "cpu",
        ),
        case("T5-small, forward", "16 tokens in, 1 out", partial(_t5, device)),
        case("T5-small, reading a weight", "2048 → 512", partial(_reading, device), rounds=9),
    ]
