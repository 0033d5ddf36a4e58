"""`from_dense`, for butterflies and for Monarch matrices."""

import pytest
import torch
from support import assert_agree, kernels_run_by, needs_gpu

from structops import bit_reversal, hadamard_transform
from structops.nn import Butterfly, Monarch

DOUBLES = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(layer, matrix):
    scale = matrix.abs().max()
    return ((layer.to_dense() - matrix) / scale).norm() / (matrix / scale).norm()


@DOUBLES
@pytest.mark.parametrize("n", [1, 2, 8, 32, 128, 1024])
@pytest.mark.parametrize("increasing", [True, False])
def test_any_butterfly_is_recovered(increasing, n, dtype):
    source = Butterfly(n, n, increasing_stride=increasing, dtype=dtype)
    matrix = source.to_dense()
    layer = Butterfly.from_dense(matrix, increasing_stride=increasing)
    assert error(layer, matrix) < 1e-13 and layer.bias is None and layer.twiddle.is_leaf
    if n > 8:
        with torch.no_grad():
            source.twiddle *= torch.rand(source.twiddle.shape) < 0.7
        sparse = source.to_dense()
        assert error(Butterfly.from_dense(sparse, increasing_stride=increasing), sparse) < 1e-13


def test_known_transforms_at_any_scale():
    eye, order = torch.eye(1024, dtype=torch.float64), bit_reversal(1024)
    F, H = torch.fft.fft(eye), hadamard_transform(eye)
    for matrix in (F[:, order], H, eye, eye.flip(0), 1e200 * H, 1e-200 * H):
        assert error(Butterfly.from_dense(matrix), matrix) < 1e-13
    assert error(Butterfly.from_dense(F[order], increasing_stride=False), F[order]) < 1e-13
    assert not Butterfly.from_dense(0 * eye).to_dense().any()


def test_one_cut_is_as_good_as_the_svd():
    matrix = torch.randn(4, 4, dtype=torch.float64)
    tails = torch.linalg.svdvals(matrix.view(2, 2, 2, 2).permute(1, 2, 0, 3))[..., 1]
    assert error(Butterfly.from_dense(matrix), matrix) < 1.001 * tails.norm() / matrix.norm()


@DOUBLES
@pytest.mark.parametrize(
    ("inputs", "outputs", "g", "p", "s", "m"),
    [
        (32, 64, 4, 8, 16, 8),
        (30, 17, 4, 8, 5, 8),
        (7, 50, 3, 3, 17, 3),
        (1, 2, 4, 1, 1, 4),
        (5, 6, 1, 5, 6, 5),
    ],
)
def test_monarch_is_its_definition(inputs, outputs, g, p, s, m, dtype):
    layer, x = Monarch(inputs, outputs, g, dtype=dtype), torch.randn(2, 3, inputs, dtype=dtype)
    assert layer.weight1.shape == (g, m, p, 1) and layer.weight2.shape == (1, s, m, g)
    first = torch.block_diag(*layer.weight1[..., 0])
    second = torch.diag_embed(layer.weight2[0]).transpose(1, 2).reshape(s * g, m * g)
    matrix = (second @ first)[:outputs, :inputs]
    assert_agree([layer.to_dense(), layer(x)], [matrix, x @ matrix.T + layer.bias])
    assert error(Monarch.from_dense(matrix, groups=g), matrix) < 1e-13


def test_monarch_runs_on_the_kernel_and_starts_at_the_scale_of_linear():
    layer, x = Monarch(96, 200), torch.randn(500, 96)
    assert kernels_run_by(lambda: layer(x)) == ["ks_multiply"] * 2
    assert 0.9 < layer(x).std() / torch.nn.Linear(96, 200)(x).std() < 1.1


@DOUBLES
@pytest.mark.parametrize("shape", [(48, 32), (30, 41)], ids=str)
def test_no_monarch_matrix_is_closer(shape, dtype):
    matrix = torch.randn(shape, dtype=dtype)
    best, other = Monarch.from_dense(matrix), Monarch(*shape[::-1], bias=False, dtype=dtype)
    gradients = torch.autograd.grad(error(best, matrix), list(best.parameters()))
    assert max(gradient.abs().max() for gradient in gradients) < 1e-12
    optimiser = torch.optim.Adam(other.parameters(), 0.05)
    for _ in range(200):
        optimiser.zero_grad()
        error(other, matrix).backward()
        optimiser.step()
    assert 1 <= error(other, matrix) / error(best, matrix) < 1.02


@pytest.mark.parametrize("kind", [Butterfly, Monarch])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dtype_and_device_are_kept_and_autocast_is_ignored(kind, where, dtype):
    matrix = kind(64, 64, device=where, dtype=dtype).to_dense().detach()
    before, state = matrix.clone(), torch.get_rng_state()
    with torch.autocast(where):
        layer = kind.from_dense(matrix)
    assert {(p.dtype, p.device) for p in layer.parameters()} == {(dtype, matrix.device)}
    assert error(layer, matrix) < 20 * torch.finfo(dtype).eps
    assert matrix.equal(before) and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("kind", [Butterfly, Monarch])
def test_bad_matrices(kind):
    ones = torch.ones(4, 4)
    wrong = [ones[0], ones[:0], ones[None], ones / 0, ones.to("meta")]
    for matrix in wrong + [ones[:2], ones[:3, :3]] * (kind is Butterfly):
        with pytest.raises(ValueError, match=r"^matrix must .* got "):
            kind.from_dense(matrix)
    for matrix in (ones.long(), ones.numpy(), ones.to_sparse()):
        with pytest.raises(TypeError, match=r"^matrix must .* got "):
            kind.from_dense(matrix)


def test_a_monarch_can_be_mapped_over_its_bias_alone():
    layer, x, biases = Monarch(8, 12), torch.randn(5, 8), torch.randn(3, 12)
    found = torch.func.vmap(lambda bias: torch.func.functional_call(layer, {"bias": bias}, x))(
        biases
    )
    torch.testing.assert_close(found, x @ layer.to_dense().T + biases[:, None])
