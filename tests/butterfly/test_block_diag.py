import pytest
import torch
from support import EVERYWHERE, ROWS, assert_agree, each_row_on

import structops
from structops import twiddle_list_concat
from structops.nn import Block2x2DiagProduct


@each_row_on(*EVERYWHERE, rows=[ROWS["butterfly_multiply_intermediate"]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("complex", [True, False])
@pytest.mark.full_on_emulator
def test_fused_equals_factor_by_factor_at_4096(complex, dtype, tolerance, row, each_backend):
    torch.manual_seed(0)
    options = {"dtype": dtype, "device": row.device}
    product, tail = Block2x2DiagProduct(4096, complex, **options), (2,) * complex
    x = torch.randn(10, 4096, *tail, **options, requires_grad=True)
    grad = torch.randn_like(x)
    chain = [x]
    for factor in product.factors[::-1]:
        halves = chain[-1].view(-1, 2, factor.size // 2, *tail)
        chain.append(structops.butterfly_factor_mult(factor.ABCD, halves).view(x.shape))
    d_x, *d_factors = torch.autograd.grad(chain[-1], [x, *product.parameters()], grad)

    twiddle = twiddle_list_concat(product)[None]
    levels = structops.butterfly_multiply_intermediate(twiddle, x)
    found = structops.butterfly_multiply_intermediate_backward(grad[:, None], twiddle, levels)
    assert_agree(levels[:, :, 0].unbind(), chain, tolerance)
    d_twiddle = torch.cat([d.movedim(2, 0) for d in reversed(d_factors)])[None]
    assert_agree(found, [d_twiddle, d_x], tolerance)
    through_module = torch.autograd.grad(product(x), [x, *product.parameters()], grad)
    assert_agree(through_module, [d_x, *d_factors], tolerance)


@pytest.mark.parametrize("complex", [True, False])
def test_factors_come_largest_first(complex):
    product, tail = Block2x2DiagProduct(8, complex), (2,) * complex
    shapes = [(factor.size, factor.ABCD.shape) for factor in product.factors]
    assert shapes == [(size, (2, 2, size // 2, *tail)) for size in (8, 4, 2)]
    assert twiddle_list_concat(product).shape == (7, 2, 2, *tail)


def test_a_complex_module_takes_both_layouts():
    product, x = Block2x2DiagProduct(8, complex=True), torch.randn(3, 8, dtype=torch.complex64)
    for module in (product, product.factors[0]):
        assert torch.view_as_real(module(x)).equal(module(torch.view_as_real(x)))
    expected = product(x).cdouble()
    with pytest.warns(UserWarning, match="Complex modules"):
        product.to(torch.complex128)
    assert_agree(product(x.cdouble()), expected, 1e-6)


@pytest.mark.parametrize("size", [0, 1, 6])
def test_the_size_is_a_power_of_two(size):
    with pytest.raises(ValueError, match=f"^size .* got {size}"):
        Block2x2DiagProduct(size)


def test_twiddle_list_concat_wants_a_product():
    with pytest.raises(TypeError, match=r"^module .* got .*Linear"):
        twiddle_list_concat(torch.nn.Linear(2, 2))
