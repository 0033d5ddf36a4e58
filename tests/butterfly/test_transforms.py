"""The exact transforms against torch.fft and SciPy, and permutations."""

from functools import partial

import pytest
import torch
from support import assert_agree, kernels_run_by, needs_gpu

from structops import bit_reversal, transforms
from structops.nn import Permutation

scipy_fft, scipy_linalg = map(pytest.importorskip, ["scipy.fft", "scipy.linalg"])
SIZES = [1, 2, 3, 4, 7, 12, 64, 100, 1024]


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", ["fft", "ifft", "dct", "dst", "idct", "idst"])
def test_it_starts_exact_on_real_and_complex_input(name, normalized, n):
    module = getattr(transforms, name)(n, normalized, dtype=torch.float64)
    for x in (randn(2, 3, n), randn(n, dtype=torch.complex128)):
        expected = getattr(scipy_fft, name)(x.numpy(), norm="ortho" if normalized else None)
        assert_agree(module(x), torch.tensor(expected), 1e-13)


@pytest.mark.parametrize("build", [transforms.dct, transforms.idst, transforms.hadamard])
def test_a_real_transform_does_not_ask_for_a_complex_dtype(build):
    for own, given in [(torch.float32, torch.float64), (torch.float64, torch.float32)]:
        with pytest.raises(TypeError, match=f"^input must .* precision, {own}, got {given}$"):
            build(8, dtype=own)(torch.ones(8, dtype=given))
    with pytest.raises(TypeError, match=r"dtypes float32, float64, float16, bfloat16, got"):
        build(8)(torch.arange(8))


@pytest.mark.parametrize("n", [1, 2, 8, 512])
def test_hadamard(n):
    H = torch.tensor(scipy_linalg.hadamard(n)).float()
    assert transforms.hadamard(n).to_dense().equal(H)
    z = randn(3, n, dtype=torch.complex64)
    assert_agree(transforms.hadamard(n, normalized=True)(z), z @ H.to(z) / n**0.5, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 5, 8, 33])
def test_circulant_and_toeplitz(rows, dtype):
    column = randn(rows, dtype=dtype)
    pairs = [(transforms.circulant(column), scipy_linalg.circulant(column))]
    for row in [None, *(randn(n, dtype=dtype) for n in (1, 4, 9, 70)), 1j * randn(rows)]:
        pairs.append((transforms.toeplitz(column, row), scipy_linalg.toeplitz(column, row)))
    for module, matrix in pairs:
        assert_agree(module.to_dense(), torch.tensor(matrix), 1e-13)


@pytest.mark.parametrize("name", ["fft", "dct", "hadamard"])
def test_a_cast_keeps_an_untrained_transform_exact_and_a_trained_one_as_it_is(name):
    build = partial(getattr(transforms, name), 32, True)
    assert build().half().double().to_dense().equal(build(dtype=torch.float64).to_dense())
    module = build()
    twiddle = module.butterfly.twiddle.detach().mul_(1.5).clone()
    assert module.double().butterfly.twiddle.equal(twiddle)


def test_a_power_of_two_needs_no_padding():
    assert transforms.circulant(randn(64)).butterfly.twiddle.shape == (1, 2, 6, 32, 2, 2)
    assert transforms.dct(64).butterfly.twiddle.shape == (1, 1, 6, 32, 2, 2)


def test_it_trains_on_the_kernel_and_stays_a_real_matrix():
    column = randn(6).requires_grad_()
    module, x = transforms.circulant(column), randn(20, 6)
    optimiser, before = torch.optim.Adam(module.parameters(), 0.02), (module(x) - x).norm()
    assert kernels_run_by(lambda: module(x)) == ["butterfly_multiply"]
    for _ in range(60):
        optimiser.zero_grad()
        (module(x) - x).square().sum().backward()
        optimiser.step()
    assert (module(x) - x).norm() < before / 5 and column.grad is None
    assert_agree(module(x), x @ module.to_dense().T)


@needs_gpu
def test_on_a_gpu():
    x = randn(3, 12).cuda()
    expected = torch.fft.ifft(torch.fft.fft(x[0]) * torch.fft.fft(x)).real
    assert_agree(transforms.circulant(x[0])(x), expected)


@pytest.mark.parametrize(
    ("call", "error", "culprit"),
    [
        (lambda: transforms.fft(0), ValueError, "n"),
        (lambda: transforms.dct(8.0), TypeError, "n"),
        (lambda: transforms.hadamard(12), ValueError, "n"),
        (lambda: transforms.ifft(8, "ortho"), TypeError, "normalized"),
        (lambda: transforms.circulant([1.0, 2.0]), TypeError, "column"),
        (lambda: transforms.circulant(torch.arange(3)), TypeError, "column"),
        (lambda: transforms.circulant(randn(2, 2)), ValueError, "column"),
        (lambda: transforms.toeplitz(randn(2), randn(0)), ValueError, "row"),
        (lambda: transforms.toeplitz(randn(2).to("meta")), ValueError, "column"),
        (lambda: bit_reversal(6), ValueError, "n"),
        *(
            (lambda p=p: Permutation(p), ValueError, "perm")
            for p in ([0, 0], [-1, 0], [1], [[0]], [])
        ),
        *(
            (lambda p=p: Permutation(p), TypeError, "perm")
            for p in ([0.0, 1.0], "01", None, [True])
        ),
        (lambda: Permutation([1, 0])(randn(3)), ValueError, "input"),
        (lambda: Permutation([1, 0])(randn(2).to("meta")), ValueError, "input"),
        (
            lambda: Permutation([1, 0]).load_state_dict({"perm": torch.ones(2).long()}),
            ValueError,
            "perm",
        ),
    ],
)
def test_bad_input(call, error, culprit):
    with pytest.raises(error, match=f"^{culprit} must .* got "):
        call()


def test_bit_reversal():
    assert bit_reversal(1).tolist() == [0]
    assert bit_reversal(256).tolist() == [int(f"{i:08b}"[::-1], 2) for i in range(256)]


def test_a_permutation_reorders_values_and_gradients():
    perm, x = torch.randperm(9), randn(2, 3, 9).requires_grad_()
    module = Permutation(perm.int())
    assert module(x).equal(x[..., perm]) and module.inverse(module(x)).equal(x)
    assert torch.autograd.grad(module(x), x, x)[0].equal(module.inverse(x))
    assert torch.compile(module, fullgraph=True, backend="aot_eager")(x).equal(module(x))


def test_a_permutation_is_saved_and_keeps_its_own_copy():
    perm = torch.tensor([2, 0, 1])
    module, other = Permutation(perm), Permutation(range(3), device="meta").to_empty(device="cpu")
    perm.zero_()
    other.load_state_dict(module.double().state_dict())
    assert other.perm.tolist() == [2, 0, 1]
    other.reset_parameters()
    assert other.perm.tolist() == [0, 1, 2]
