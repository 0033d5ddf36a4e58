"""`warp` against torch, SciPy and OpenCV, on data as people have them."""

import itertools
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from allocation import peak_bytes
from scipy import ndimage
from support import assert_agree, deterministic, kernels_run_by, threads

from structops import theta_from_pixels, warp
from structops._testing.check import differentiate, on_device
from structops._testing.warp import WARPS, in_torch

PADDINGS = "zeros", "border", "reflection"
INTEGERS = torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64
positional = WARPS[0].function


def problem(d, count=3, shape=(4, 6, 9), size=(3, 5, 21)):
    torch.manual_seed(0)
    theta = torch.eye(d, d + 1) + 0.4 * torch.randn(count, d, d + 1)
    tensors = torch.randn(count, 2, *shape[-d:]), theta, 0.2 * torch.randn(count, *size[-d:], d)
    return *(t.double() for t in tensors), size[-d:]


def run(device, *args):
    return positional(*on_device(args, device)).cpu()


@pytest.mark.fuzz
@pytest.mark.parametrize(
    ("d", "mode"), [*itertools.product((2, 3), ("nearest", "bilinear")), (2, "bicubic")]
)
@pytest.mark.parametrize("shape", [(4, 6, 9), (1, 2, 1)], ids=str)
def test_it_is_torchs_grid_sample_of_torchs_grid(d, mode, shape, device):
    for padding, corners in itertools.product(PADDINGS, (False, True)):
        image, theta, u, size = problem(d, shape=shape)
        args = image, theta, 5 * u, size, mode, padding, corners
        expected, grads = differentiate(in_torch, args)
        found, _ = differentiate(positional, on_device(args, device), on_device(grads, device))
        assert_agree(on_device(found, "cpu"), expected, scale=100)


def test_a_cubic_in_3d_is_the_2d_one_on_every_slice(device):
    (volume, _, _, _), (_, flat, _, _) = problem(3), problem(2)
    theta = torch.eye(3, 4).double().repeat(3, 1, 1)
    theta[:, :2, [0, 1, 3]] = flat
    expected = in_torch(volume.flatten(1, 2), flat, None, (6, 9), "bicubic", "border", False)
    assert_agree(
        run(device, volume, theta, None, None, "bicubic", "border").flatten(1, 2), expected
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, *INTEGERS], ids=str)
def test_the_identity_and_whole_shifts_change_no_bit(dtype, device):
    image = (100 * torch.rand(1, 2, 7, 13, 37)).to(dtype)
    for mode, corners in itertools.product(("nearest", "bilinear", "bicubic"), (False, True)):
        assert run(device, image, None, None, None, mode, "zeros", corners).equal(image)
    flip = torch.diag(torch.tensor([-1.0, 1, 1, 0]))[:3]
    assert run(device, image, flip).double().equal(image.double().flip(-1))


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("d", [2, 3])
def test_integers_are_rounded_and_clamped_at_any_alignment(dtype, d, device):
    image, theta, u, size = problem(d)
    limits = torch.iinfo(dtype)
    low, high = max(limits.min, -(2**40)), min(limits.max, 2**40)
    wide = torch.where(image > 0, high, low).double()
    for lead, mode in zip((0, 1, 3), ("nearest", "bilinear", "bicubic"), strict=True):
        stored = F.pad(wide.flatten(), (lead, 0)).to(device, dtype)[lead:].view_as(wide)
        found = run(device, stored, theta, u, size, mode)
        expected = positional(wide, theta, u, size, mode).clamp(limits.min, limits.max)
        assert found.dtype == dtype
        assert (found.double() - expected).abs().max() <= 0.5 + (high - low) * (
            3e-6 if high < 2**16 else 1e-14
        )


def test_the_nearest_pixel_keeps_all_its_bits(device):
    _, theta, u, size = problem(2)
    big = 2**62 + torch.arange(3 * 54).view(3, 1, 6, 9)
    expected = in_torch((big - 2**62).double(), theta, u, size, "nearest", "border", False)
    assert run(device, big, theta, u, size, "nearest", "border").equal(2**62 + expected.long())
    assert run(device, big % 2 == 1, theta, u, size, "nearest", "border").equal(expected % 2 == 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_has_float32_coordinates(dtype, device):
    image = torch.rand(1, 1, 2, 3000).to(dtype)
    theta = torch.tensor([[[0.9371, 0, 0.0123], [0, 1, 0]]])
    expected = warp(image.double(), theta.double())
    assert (run(device, image, theta) - expected).abs().max() < torch.finfo(dtype).eps + 5e-4


@pytest.mark.fuzz
@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.uint8, [0, 3, 200, 255]),
        (torch.int16, [-900, -1, 0, 7]),
        (torch.int64, [-(2**63), 0, 2**62, 2**62 + 1]),
        (torch.bool, [0, 1]),
    ],
    ids=str,
)
def test_labels_are_the_argmax_of_the_warped_one_hot_encoding(d, dtype, values, device):
    _, theta, u, size = problem(d)
    classes = torch.randint(len(values), (3, 1, *(4, 8, 16)[-d:]))
    one_hot = F.one_hot(classes[:, 0], len(values)).movedim(-1, 1).double()
    halved = torch.eye(d, d + 1).double().expand(3, -1, -1), None, (2, 4, 8)[-d:]  # full of ties
    for padding, where in itertools.product(PADDINGS, [(theta, u, size), halved]):
        weights = in_torch(one_hot, *where, "bilinear", padding, False)
        weights[:, values.index(0)] += 1 - weights.sum(1)
        table = torch.tensor(values).to(dtype)
        found = run(device, table[classes], *where, "label", padding)
        assert found.equal(table[weights.argmax(1, keepdim=True)])


@pytest.mark.fuzz
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "label"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64], ids=str)
def test_wild_coordinates_never_become_indices(mode, dtype, device):
    if mode == "label" and dtype.is_floating_point:
        pytest.skip("labels are integers")
    wild = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 1e10, -1e19, 0])
    u, image = (
        torch.stack([wild, 0 * wild.nan_to_num()], -1)[None, None],
        torch.full((1, 1, 3, 5), 7).to(dtype),
    )
    none = math.nan if dtype.is_floating_point else 0
    zeros, border, reflection = (
        run(device, image, None, u, None, mode, p).flatten().double() for p in PADDINGS
    )
    for found, expected in [
        (zeros[:7], [none] + [0] * 6),
        (border, [none] + [7] * 7),
        (reflection[:3], [none] * 3),
    ]:
        torch.testing.assert_close(
            found, found.new_tensor(expected), equal_nan=True, rtol=1e-6, atol=0
        )
    assert all(value in (0, 7) or math.isnan(value) for value in reflection.round().tolist())


def test_ties_fall_by_the_rule_at_sizes_that_do_not_divide(device):
    for n, m in [(24, 20), (16, 20), (28, 14), (30, 35)]:
        twice = torch.arange(1, 2 * m, 2) * n - m  # 2m times the coordinate
        expected = {
            "nearest": (twice.double() / (2 * m)).round(),
            "label": (twice + m - 1) // (2 * m),
        }
        for mode, indices in expected.items():
            found = run(
                device, torch.arange(n).view(1, 1, 1, n), None, None, (1, m), mode, "border"
            )
            assert found.flatten().equal(indices.long().clamp(0, n - 1))


def test_volumes_under_a_bare_2d_theta_are_refused():
    with pytest.raises(ValueError, match=r"^theta must have the batch dimensions N of a 2-D input"):
        warp(torch.zeros(2, 1, 4, 5, 6), torch.eye(2, 3))


@pytest.mark.full
def test_integer_images_run_in_onnxruntime():
    onnxruntime = pytest.importorskip("onnxruntime")
    image, theta, *_ = problem(2)

    class Model(torch.nn.Module):
        def forward(self, image, matrix):
            return warp(image, theta_from_pixels(matrix, image.shape[2:]), mode="nearest")

    args = (99 * image).short(), theta
    file = torch.onnx.export(Model().eval(), args, verbose=False).model_proto.SerializeToString()
    (found,) = onnxruntime.InferenceSession(file).run(
        None, {"image": args[0].numpy(), "matrix": theta.numpy()}
    )
    assert torch.from_numpy(found).equal(Model()(*args))


def test_a_nan_on_the_edge_stays_out_of_the_padding(device):
    image = torch.full((1, 1, 4, 4), math.nan)
    assert not run(device, image, torch.tensor([[1.0, 0, 4], [0, 1, 0]])).any()


@pytest.mark.fuzz
@pytest.mark.parametrize("shared", [(0,), (1,), (2,), (1, 2)], ids=str)
def test_a_shared_argument_gets_the_sum_of_its_gradients(shared, device):
    *tensors, size = problem(3, count=5)
    args = (
        *(t[:1] if i in shared else t for i, t in enumerate(tensors)),
        size,
        "bilinear",
        "zeros",
        False,
    )

    def expanded(*args):
        return in_torch(*(t.expand(5, *t.shape[1:]) for t in args[:3]), *args[3:])

    expected, grads = differentiate(expanded, args)
    for mode in (False, True):
        with deterministic(mode):
            found, _ = differentiate(positional, on_device(args, device), on_device(grads, device))
        assert_agree(on_device(found, "cpu"), expected)


@pytest.mark.fuzz
@pytest.mark.parametrize(("images", "count"), [(1, 1), (2, 2), (5, 5), (1, 4)])
def test_threads_split_a_volume_and_agree(images, count):
    image, theta, u, size = problem(3, count, (12, 13, 14), (11, 17, 35))
    args = image[:images], theta, u, size
    with threads(1):
        expected, grads = differentiate(positional, args)
    for number in (2, 3, 7):
        with threads(number):
            assert_agree(differentiate(positional, args, grads)[0], expected)


def test_channels_last_and_a_field_with_its_components_first_are_read_in_place():
    image, theta, u, size = (
        t.float() if torch.is_tensor(t) else t for t in problem(2, 8, (64, 64), (64, 80))
    )
    last, first = (
        image[:1].contiguous(memory_format=torch.channels_last),
        u.movedim(-1, 1).contiguous().movedim(1, -1),
    )
    expected = positional(image[:1].repeat(8, 1, 1, 1), theta, u, size)
    assert positional(last, theta, first).equal(expected)
    assert peak_bytes(lambda: positional(last, theta, first)) < 1.01 * expected.nbytes


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "label"])
def test_the_kernel_serves_integers(mode):
    image, theta, *_ = problem(3)
    assert kernels_run_by(lambda: warp(image.short(), theta.requires_grad_(), mode=mode)) == [
        "warp"
    ]


def test_an_axis_too_long_for_float32(device):
    image = torch.arange(2**22 + 5).remainder(251).view(1, 1, 1, -1)
    theta = theta_from_pixels([[1, 0, 0], [0, 1, 2**22 + 0.25]], image.shape[2:], (1, 3))
    expected = (0.75 * image + 0.25 * image.roll(-1))[..., 2**22 :][..., :3]
    for dtype in (torch.float32, torch.float16):
        assert_agree(run(device, image.to(dtype), theta, None, (1, 3)), expected.to(dtype), 1e-7)


@pytest.mark.huge
def test_a_volume_of_over_2_to_the_31_voxels():
    volume = torch.zeros(1, 1, 2100, 1024, 1024, dtype=torch.uint8)
    volume[..., -9:, :, :] = torch.randint(256, (9, 1024, 1024), dtype=torch.uint8)
    for mode in ("bilinear", "label"):
        assert warp(volume, mode=mode)[..., -12:, :, :].equal(volume[..., -12:, :, :])


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize(
    ("padding", "corners", "theirs"),
    [
        ("zeros", False, "grid-constant"),
        ("border", True, "nearest"),
        ("reflection", False, "reflect"),
        ("reflection", True, "mirror"),
    ],
)
def test_a_matrix_in_pixels_is_scipys(d, padding, corners, theirs):
    image, matrix, _, size = problem(d)
    homogeneous = numpy.vstack([matrix[0].numpy(), numpy.eye(d + 1)[d]])
    expected = ndimage.affine_transform(
        image[0, 0], homogeneous, output_shape=size, order=1, mode=theirs
    )
    for given in (matrix, homogeneous):
        theta = theta_from_pixels(given, image.shape[2:], size, align_corners=corners)
        found = positional(image, theta, None, size, "bilinear", padding, corners)
        assert_agree(found[0, 0], torch.from_numpy(expected))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_matrix_in_pixels_is_opencvs(mode, inverse):
    cv2 = pytest.importorskip("cv2")
    image, matrix = torch.rand(30, 50, 3), cv2.getRotationMatrix2D((20, 12), 25, 1.2)
    flags = (cv2.INTER_LINEAR if mode == "bilinear" else cv2.INTER_CUBIC) | cv2.WARP_INVERSE_MAP * (
        not inverse
    )
    expected = cv2.warpAffine(image.numpy(), matrix, (44, 36), flags=flags)
    theta = theta_from_pixels(matrix, (30, 50), (36, 44), indexing="xy", inverse=inverse)
    found = warp(image.permute(2, 0, 1), theta, size=(36, 44), mode=mode).permute(1, 2, 0)
    # OpenCV rounds some coordinates to a 32nd of a pixel.
    assert (found - torch.from_numpy(expected)).abs().max() < 0.04


def test_a_matrix_in_pixels_is_differentiable_and_bad_ones_are_refused():
    matrix = problem(2)[1]
    assert torch.autograd.gradcheck(
        lambda m: theta_from_pixels(m, (5, 7), (3, 9), inverse=True), matrix.requires_grad_()
    )
    assert theta_from_pixels(matrix.half(), (5, 7)).dtype == torch.float32
    for args, options, message in [
        ((numpy.eye(2), (5, 7)), {}, "matrix must have shape"),
        ((numpy.ones((3, 3)), (5, 7)), {}, "matrix must end in the row"),
        (([[1, 0, 0], [0, 1, 0], [9e-6, 0, 1]], (4000, 4000)), {}, "matrix must end in the row"),
        ((numpy.ones((2, 3)), (5, 7)), {"inverse": True}, "matrix must be invertible"),
        (("eye", (5, 7)), {}, "matrix must be a tensor"),
        ((matrix, (1, 1, 5, 7)), {}, "input_size must"),
        ((matrix, (5, 7), (2, 5, 7)), {}, "output_size must"),
        ((matrix, (5, 7)), {"indexing": "yx"}, "indexing must"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^{message}.* got "):
            theta_from_pixels(*args, **options)


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 9])
@pytest.mark.parametrize("planes", [(), (5,)], ids=["image", "volume"])
def test_folded_rows_in_bands_that_threads_cut(dtype, width, planes):
    d = 2 + len(planes)
    image, theta, u, size = problem(d, count=2, shape=(9, 12, 11), size=(*planes, 71, width))
    for moved, zoom in (None, 0.4), (u, 1), (u.mT.contiguous().mT, 0.4):
        tensors = image.repeat(1, 40, *[1] * d), zoom * theta, moved
        args = *(x if x is None else x.to(dtype) for x in tensors), size, "bilinear", "zeros", False
        wide = [x.double() if isinstance(x, torch.Tensor) else x for x in args]
        expected, grads = differentiate(in_torch, wide)
        with threads(3):
            found, _ = differentiate(positional, args, [g.to(dtype) for g in grads])
        assert_agree([y.double() for y in found], expected, 200 * torch.finfo(dtype).eps)
