"""Small random models from transformers, timm and torchvision, each with an input."""

from functools import cache

import torch
from vision import timm, torchvision, transformers

TEXT = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
BLOCK = SIZES | {"intermediate_size": 40}
SPEECH = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3)}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}


def tokens():
    return {"input_ids": torch.randint(1, 40, (2, 7))}


def translation():
    return tokens() | {"decoder_input_ids": torch.randint(1, 40, (2, 5))}


def images(size=32, name="x"):
    return lambda: {name: torch.randn(2, 3, size, size)}


def hugging_face(name, **options):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**options))


PIXELS, models = images(16, "pixel_values"), torchvision.models
EYES = BLOCK | {"image_size": 16, "patch_size": 8}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}
T5 = {"d_model": 24, "d_kv": 12, "d_ff": 40, "num_layers": 1, "num_heads": 2}
HUGGING_FACE = {
    "BERT": (hugging_face("BertForSequenceClassification", **TEXT, **BLOCK), tokens),
    "CLIP": (
        hugging_face("CLIPModel", text_config=TEXT | BLOCK, vision_config=EYES, projection_dim=8),
        lambda: tokens() | PIXELS(),
    ),
    "Falcon": (hugging_face("FalconForCausalLM", **TEXT, **SIZES), tokens),
    "GPT-2": (hugging_face("GPT2LMHeadModel", **TEXT, **SIZES), tokens),
    "Llama": (hugging_face("LlamaForCausalLM", **TEXT, **BLOCK), tokens),
    "Swin": (
        hugging_face("SwinForImageClassification", **SWIN, image_size=16, window_size=2),
        PIXELS,
    ),
    "T5": (hugging_face("T5ForConditionalGeneration", **TEXT, **T5), translation),
    "ViT": (hugging_face("ViTForImageClassification", **EYES), PIXELS),
    "WavLM": (
        hugging_face("WavLMModel", **BLOCK, **SPEECH),
        lambda: {"input_values": torch.randn(2, 60)},
    ),
}
OTHERS = {
    "timm ConvNeXt": (
        lambda: timm.models.ConvNeXt(depths=(1,) * 4, dims=(8,) * 4, num_classes=3),
        images(),
    ),
    "timm EfficientNet": (lambda: timm.create_model("test_efficientnet", num_classes=3), images()),
    "timm ViT": (
        lambda: timm.models.VisionTransformer(16, 8, embed_dim=12, depth=1, num_heads=2),
        images(16),
    ),
    "torchvision MobileNetV2": (
        lambda: models.MobileNetV2(3, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]),
        images(),
    ),
    "torchvision ResNet-50": (
        lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, 3, width_per_group=4),
        images(),
    ),
    "torchvision Swin": (
        lambda: models.SwinTransformer([4, 4], **SWIN, window_size=[2, 2], num_classes=3),
        images(16),
    ),
    "torchvision ViT": (lambda: models.VisionTransformer(16, 8, 1, 2, 12, 20), images(16)),
}
ARCHITECTURES = HUGGING_FACE | OTHERS


@cache
def pretrained(name):
    """The model, in evaluation mode and with no weight left at zero, and an input. Copy it."""
    torch.manual_seed(0)
    build, example = ARCHITECTURES[name]
    model = build().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 20
    return model, example()


def run(model, example):
    """Its main output."""
    result = model(**example)
    return result if isinstance(result, torch.Tensor) else result[0]
