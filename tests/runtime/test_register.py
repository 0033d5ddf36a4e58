"""The registration helper, on toy operators whose gradients are not autograd's."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from support import assert_agree, kernels_run_by, threads
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import structops
from structops.runtime import loader
from structops.runtime.register import register
from structops.runtime.toolchain import Target

X = torch.tensor([-2.0, 0.0, 0.5], dtype=torch.float64)


@pytest.fixture(scope="module")
def smooth_abs(tmp_path_factory):
    """|x|, with the gradient tanh(x), and kernels of its own."""
    root = shutil.copytree(Path(__file__).parent / "csrc", tmp_path_factory.mktemp("toy") / "csrc")
    shutil.copytree(Target("toy").root / "common", root / "common")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "Target", partial(Target, root=root))
        loader.load("toy")
    return register(
        "toy::toy_abs(Tensor x) -> Tensor",
        shape=lambda x: [(x.shape, x.dtype)],
        derivation=torch.abs,
        backward=lambda g, x, needs: (g * x.tanh(),),
        jvp=lambda dx, x: dx * x.tanh(),
    )


def by_backward(f, x, **options):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x, **options)[0]


def by_dual_numbers(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=True)


FIRST_ORDER = {
    "backward": by_backward,
    "create_graph": partial(by_backward, create_graph=True),
    "dual numbers": by_dual_numbers,
    "grad": lambda f, x: grad(lambda x: f(x).sum())(x),
    "vmap of grad": lambda f, x: vmap(grad(f))(x),
    "backward of vmap": lambda f, x: by_backward(vmap(f), x),
    "jacrev": lambda f, x: jacrev(f)(x).diag(),
    "jacfwd": lambda f, x: jacfwd(f)(x).diag(),
    "jvp": lambda f, x: jvp(f, (x,), (torch.ones_like(x),))[1],
    "compile": lambda f, x: by_backward(compiled(lambda x: f(x)), x),
    "compile of grad": lambda f, x: compiled(grad(lambda x: f(x).sum()))(x),
}


@pytest.mark.parametrize("way", FIRST_ORDER)
def test_its_own_gradient_is_used_everywhere(smooth_abs, way, each_backend):
    assert smooth_abs(X).equal(X.abs())
    assert_agree(FIRST_ORDER[way](smooth_abs, X), X.tanh())


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_second_order_differentiates_its_own_gradient(smooth_abs, outer, inner, each_backend):
    assert_agree(outer(inner(lambda x: smooth_abs(x).sum()))(X), (1 - X.tanh().square()).diag())


def test_its_kernels_run(smooth_abs):
    assert kernels_run_by(lambda: by_backward(smooth_abs, X)) == ["toy_abs", "toy_abs_vjp"]


def test_an_error_in_a_kernels_thread_keeps_its_message(smooth_abs):
    with threads(2), pytest.raises(RuntimeError, match="a job's own words"):
        torch.ops.structops_cpu.toy_fail(X)


def polar_backward(d_r, d_scaled, x, y, gain, r, scaled, *, needs):
    d_r, d_scaled = (torch.zeros_like(r) if d is None else d for d in (d_r, d_scaled))
    safe = r.where(r > 0, 1)
    return d_r * x / safe + d_scaled * gain, None if y is None else d_r * y / safe


def polar_jvp(dx, dy, x, y, gain, r, scaled):
    return (x * dx + (0 if y is None else y * dy)) / r.where(r > 0, 1), dx * gain


POLAR = {
    "schema": "toy_polar(Tensor x, Tensor? y, float gain) -> saved (Tensor, Tensor)",
    "shape": lambda x, y, gain: [(x.shape, x.dtype)] * 2,
    "derivation": lambda x, y, gain: ((x * x + (0 if y is None else y * y)).sqrt(), x * gain),
    "backward": polar_backward,
    "jvp": polar_jvp,
    "autocast": "float32",
}


@structops.backend("torch")
def test_several_outputs_saved_outputs_and_an_optional_tensor():
    polar = register(**POLAR)
    x, y = (X + 1).requires_grad_(), X.flip(0).requires_grad_()
    for args in [(x, y, 2.0), (x, None, 2.0)]:
        assert gradcheck(polar, args, check_forward_ad=True)
        assert gradgradcheck(polar, args, check_fwd_over_rev=True)
        assert_agree(
            *(
                by_backward(wrap(lambda x, rest=args[1:]: sum(polar(x, *rest))), x)
                for wrap in (compiled, lambda f: f)
            )
        )
    assert hessian(lambda x: polar(x, x, 1.0)[0].sum())(X).isfinite().all()
    with torch.autocast("cpu"):
        assert polar(x.bfloat16(), None, 2.0)[0].dtype == torch.float32


@structops.backend("torch")
def test_registering_a_name_again_leaves_the_first_working():
    first = register(**POLAR)
    second = register(**POLAR | {"derivation": lambda x, y, gain: (x + 1, x + 2)})
    assert first(X, None, 3.0)[1].equal(3 * X) and second(X, None, 3.0)[1].equal(X + 2)


def test_a_jvp_needs_a_backward():
    with pytest.raises(ValueError, match=r"^backward"):
        register(**POLAR | {"backward": None})


@pytest.mark.parametrize(
    "schema", ["toy", "toy(Tensor) -> Tensor", "toy(shape_onyl Tensor x) -> Tensor"]
)
def test_a_malformed_schema_is_refused(schema):
    with pytest.raises(ValueError, match=r"^schema"):
        register(**POLAR | {"schema": schema})


def test_the_schema_says_what_the_backward_gets():
    def backward(g, x, offset, *, needs):
        assert needs == (True, False) and x.shape == X.shape and not x.any()
        return 2 * g, None

    double = register(
        "toy_double(shape_only Tensor x, non_differentiable Tensor offset) -> Tensor",
        shape=lambda x, offset: [(x.shape, x.dtype)],
        derivation=lambda x, offset: 2 * x + offset,
        backward=backward,
    )
    x, offset = X.clone().requires_grad_(), X.clone().requires_grad_()
    double(x, offset).sum().backward()  # on the native back end, as it has no family
    assert x.grad.tolist() == [2, 2, 2] and offset.grad is None


def test_autograd_passes_over_an_unused_output():
    polar = register(**POLAR | {"backward": None, "jvp": None})
    assert by_backward(lambda x: polar(x, None, 3.0)[1], X + 1).tolist() == [3, 3, 3]
