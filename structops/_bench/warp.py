"""The warp's benchmarks, which are among the affine family's.

`torch` is `F.affine_grid` and `F.grid_sample`. The transforms turn by up to about 20 degrees, and
scale and shift a little. SimpleITK and OpenCV are left out unless they are installed.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders
from structops._testing.rows import Source
from structops._testing.warp import in_torch

VOLUME, IMAGES = (1, 1, 128, 128, 128), (64, 3, 224, 224)


def _matrices(count: int, size: tuple[int, ...]) -> Tensor:
    """In pixels, with x first, from the output to the input."""
    d, source = len(size), Source(torch.float64)
    turn, middle = source.randn(count, d, d, scale=0.15), (torch.tensor(size[::-1]) - 1) / 2
    A = torch.linalg.matrix_exp(turn - turn.mT) * (1 + source.randn(count, 1, 1, scale=0.05))
    shift = middle - A @ middle.double() + source.randn(count, d, scale=3)
    return torch.cat([A, shift[..., None]], 2)


def _smooth(shape: tuple[int, ...], seed: int) -> Tensor:
    coarse = Source(seed=seed).randn(*shape[:2], *(n // 16 for n in shape[2:]))
    return F.interpolate(coarse, shape[2:], mode="bilinear" if len(shape) == 4 else "trilinear")


def _simpleitk(volume: Tensor, matrix: Tensor) -> Callable[[], Any]:
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    image = sitk.GetImageFromArray(volume[0, 0].numpy())
    transform = sitk.AffineTransform(matrix[:, :3].flatten().tolist(), matrix[:, 3].tolist())
    return partial(sitk.Resample, image, transform, sitk.sitkLinear)


def _opencv(images: Tensor, matrices: Tensor) -> Callable[[], Any]:
    """An image at a time, into one array for the batch."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    given, flags = images.permute(0, 2, 3, 1), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def run() -> Tensor:
        result = numpy.empty_like(arrays := given.numpy())
        for image, matrix, into in zip(arrays, matrices.numpy(), result, strict=True):
            cv2.warpAffine(image, matrix, image.shape[1::-1], into, flags)
        return torch.from_numpy(result).permute(0, 3, 1, 2)

    return run


def _warps(mode: str, device: str, shape: tuple[int, ...], variant: str) -> Contenders:
    size, matrices = shape[2:], _matrices(shape[0], shape[2:])
    theta = structops.theta_from_pixels(matrices, size, indexing="xy").float().to(device)
    image, grad = (_smooth(shape, seed).to(device) for seed in (0, 1))
    u = None
    if variant == "displaced":
        u = 0.03 * _smooth((1, 3, *size), 2).movedim(1, -1).contiguous().to(device)
    if "channels last" in variant:
        image = image.contiguous(memory_format=torch.channels_last)
    if "uint8" in variant:
        image = (128 + 30 * image).clamp(0, 255).byte()
    leaves = [theta if u is None else u] + [image] * (variant == "also the input's gradient")

    def step(function: Callable[[], Tensor]) -> Any:
        return (
            function()
            if mode == FORWARD
            else (y := function(), *torch.autograd.grad(y, leaves, grad))
        )

    for leaf in leaves:
        leaf.requires_grad_(mode == TRAINING)
    contenders = {"structops": partial(step, partial(structops.warp, image, theta, displacement=u))}
    if image.is_floating_point():
        contenders["torch"] = partial(
            step, partial(in_torch, image, theta, u, size, "bilinear", "zeros", False)
        )
    if (device, mode, shape, variant) == ("cpu", FORWARD, VOLUME, "") and find_spec("SimpleITK"):
        return contenders | {"SimpleITK": _simpleitk(image, matrices[0])}
    if device == "cpu" and "channels last" in variant and find_spec("cv2"):
        return contenders | {"OpenCV": _opencv(image, matrices)}
    return dict(contenders)


def _labels(device: str) -> Contenders:
    """Twenty classes, in regions about 16 voxels across."""
    labels, size = _smooth((1, 20, *VOLUME[2:]), 0).argmax(1, True).to(device), VOLUME[2:]
    theta = structops.theta_from_pixels(_matrices(1, size), size, indexing="xy").float().to(device)

    def one_hot() -> Tensor:
        encoded = theta.new_zeros(1, 20, *size).scatter_(1, labels, 1)
        return (
            in_torch(encoded, theta, None, size, "bilinear", "border", False).max(1, True).indices
        )

    ours = partial(structops.warp, labels, theta, mode="label", padding_mode="border")
    return {"structops": ours, "one-hot": one_hot}


def warp_cases(device: str) -> list[Case]:
    """The cases on this kind of device."""
    found = []
    for mode, shape, variant in [
        *((mode, shape, "") for mode in (FORWARD, TRAINING) for shape in (VOLUME, IMAGES)),
        *((mode, VOLUME, "displaced") for mode in (FORWARD, TRAINING)),
        (TRAINING, VOLUME, "also the input's gradient"),
        (FORWARD, IMAGES, "channels last"),
        (FORWARD, IMAGES, "channels last, uint8"),
    ]:
        label, make = (
            f"{shape}, {variant}".removesuffix(", "),
            partial(_warps, mode, device, shape, variant),
        )
        memory = torch.Size(shape).numel() * (1 if "uint8" in variant else 4)
        found.append(
            Case(
                f"warp, {mode}", label, make, ("torch",), device == "cpu", memory, device, rounds=7
            )
        )
    labels = Case(
        f"warp, {FORWARD}",
        f"{VOLUME}, 20 labels",
        partial(_labels, device),
        device=device,
        rounds=3,
    )
    return [*found, labels]
