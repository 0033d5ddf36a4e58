"""An operand that a batch shares costs memory once, and gives the result of its copies."""

import pytest
import torch
from allocation import check_shared
from support import assert_agree

from structops import (
    butterfly_multiply,
    butterfly_multiply_tied,
    hadamard_transform,
    ks_multiply,
    nn,
    transforms,
)


def leaf(*shape):
    return (torch.randn(shape) * 0.7).requires_grad_()


def repeated(own, shape):
    return (torch.randn(own) * 0.7).expand(shape)


def trimmed(twiddle, x):
    return butterfly_multiply(twiddle, x, True, 2)


CASES = {
    "rows": lambda: (trimmed, leaf(1, 1, 9, 256, 2, 2), repeated((4, 1, 1, 512), (4, 256, 1, 512))),
    "stacks": lambda: (
        trimmed,
        repeated((8, 128, 2, 2), (128, 1, 8, 128, 2, 2)),
        leaf(2, 1, 256),
    ),
    "blocks": lambda: (ks_multiply, repeated((1, 64, 64, 1), (16, 64, 64, 8)), leaf(8192)),
    "runs of blocks": lambda: (ks_multiply, repeated((32, 32, 2), (256, 32, 32, 2)), leaf(16384)),
    "rows of blocks": lambda: (ks_multiply, leaf(2, 2, 256, 2), repeated(1024, (512, 1024))),
    "Butterfly": lambda: (nn.Butterfly(512, 2, complex=True), repeated(512, (1024, 512))),
    "Monarch": lambda: (nn.Monarch(1023, 4), repeated((2, 1023), (256, 2, 1023))),
    "Transform": lambda: (transforms.toeplitz(leaf(2), leaf(250)), repeated(250, (2048, 250))),
}


@pytest.mark.parametrize("name", CASES)
def test_an_expanded_operand(name, each_backend):
    check_shared(*CASES[name](), most=2**20)  # a copy has 2^21 bytes


def test_where_the_result_is_as_large_as_a_copy(each_backend):
    check_shared(hadamard_transform, repeated(512, (1024, 512)), most=1.1 * 2**21)
    for pair in ((), (2,)):
        twiddle, x = repeated((255, 2, 2, *pair), (512, 255, 2, 2, *pair)), leaf(256, *pair)
        check_shared(butterfly_multiply_tied, twiddle, x, most=1.5 * 512 * x.nbytes)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.full)], ids=str
)
def test_stacks_that_share_an_input_and_keep_few_outputs(dtype, each_backend):
    twiddle, x = (
        t.detach().to(dtype).requires_grad_() for t in (leaf(16, 1, 4, 8, 2, 2), leaf(16384, 1, 16))
    )
    most = 2**23 if each_backend == "native" else 2**24  # a gradient for each stack has 2^24 bytes
    check_shared(
        lambda *args: butterfly_multiply(*args, True, 1),
        twiddle,
        x,
        most=most,
        reference=lambda *args: butterfly_multiply(*args)[..., :1],
    )


def test_samples_of_vmap_share_the_weight():
    weight, x = leaf(2, 64, 48, 2), leaf(64, 192)
    check_shared(torch.vmap(ks_multiply, (None, 0)), weight, x, most=2**20, reference=ks_multiply)


def test_each_repeat_that_needs_a_gradient_gets_its_own():
    weight, x = leaf(2, 3, 4, 2), repeated(16, (5, 16)).requires_grad_()
    g = torch.randn(5, 12)
    assert_agree(
        torch.autograd.grad(ks_multiply(weight, x), x, g),
        ks_multiply(weight.transpose(1, 2), g),
        1e-6,
    )


def test_an_error_has_the_shape_that_was_given():
    x = repeated(7, (5, 1, 7))
    for call in (
        lambda: butterfly_multiply(leaf(1, 1, 1, 1, 2, 2), x),
        lambda: ks_multiply(leaf(1, 2, 2, 1), x),
        lambda: hadamard_transform(x),
    ):
        with pytest.raises(ValueError, match=r"^input must have shape .* got \(5, 1, 7\)"):
            call()
