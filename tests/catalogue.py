"""Every public module, and how to call it. An entry keeps its key, which names its checkpoints.

A module's rows in the operator table are its entries. Those written here are the modules whose
released checkpoints have other sizes, and those that take more than one tensor.
"""

from importlib.util import find_spec

import torch

import structops
from structops import nn, transforms
from structops._testing.table import MODULES


def _adapted():
    model = torch.nn.Sequential(torch.nn.Linear(6, 3))
    structops.add_butterfly_adapters(model, ["0"], nblocks=2)
    return model


def _rbf():
    from gpytorch import kernels

    return kernels.ScaleKernel(kernels.RBFKernel())


def _grid_gp():
    from structops.gp import GridGP

    x = torch.rand(50)
    return GridGP(_rbf(), 8, [(0, 1)]).partial_fit(x, x.sin())


def _vecchia_gp():
    from structops.gp import VecchiaGP

    x = torch.rand(50, 2)
    return VecchiaGP(num_neighbors=5, ard=True).fit(x, x.sin().sum(1), steps=0)


def _grid_kernel():
    from structops.gp import GridInterpolationKernel

    return GridInterpolationKernel(_rbf(), 8, grid_bounds=[(0, 1)])


def _floats(*shape):
    return lambda: (torch.rand(4, *shape),)


def _with_integers(shape, integers):
    return lambda: (torch.rand(4, *shape), torch.randint(5, (4, *integers)))


STACK = {"num_layers": 2, "bidirectional": True, "batch_first": True}
SEQUENCES, WITH_SKIPS = _floats(5, 3), _with_integers((5, 3), (5,))

# How to build it, and how to draw a batch of four for it.
CATALOGUE = {
    "Block2x2DiagProduct": (lambda: nn.Block2x2DiagProduct(8, complex=True), _floats(8, 2)),
    "Butterfly": (lambda: nn.Butterfly(6, 19, nblocks=2), _floats(6)),
    "Butterfly, complex": (lambda: nn.Butterfly(8, 5, True, True, False), _floats(8)),
    "HadamardRotation": (lambda: nn.HadamardRotation(24, block_size=12), _floats(24)),
    "IndexLinear": (lambda: nn.IndexLinear(6, 9), _with_integers((6,), (3,))),
    "LearnedNonlin": (lambda: nn.LearnedNonlin(6, init="gelu"), _floats(6, 2)),
    "LegacyAffineGrid": (lambda: nn.LegacyAffineGrid(3, 2), _floats(2, 3)),
    "Monarch": (lambda: nn.Monarch(10, 17, 3), _floats(10)),
    "OrthogonalButterfly": (lambda: nn.OrthogonalButterfly(6, 2), _floats(6)),
    "OrthogonalButterfly, adapter": (_adapted, _floats(6)),
    "PCADenoise": (lambda: nn.PCADenoise(4, 2), _floats(4, 5)),
    "Permutation": (lambda: nn.Permutation(torch.randperm(7)), _floats(7)),
    "SampledOutput": (lambda: nn.SampledOutput(6, torch.rand(5)), _with_integers((6,), ())),
    "Transform, dct": (lambda: transforms.dct(6), _floats(6)),
    "Transform, dst": (lambda: transforms.dst(4), _floats(4)),
    "Transform, fft": (lambda: transforms.fft(8), _floats(8)),
    "Transform, hadamard": (lambda: transforms.hadamard(4), _floats(4)),
    "Transform, idct": (lambda: transforms.idct(6), _floats(6)),
    "Transform, toeplitz": (lambda: transforms.toeplitz(torch.rand(3), torch.rand(5)), _floats(5)),
    "GRU": (lambda: nn.GRU(3, 4, **STACK, layer_norm=True), SEQUENCES),
    "LSTM": (lambda: nn.LSTM(3, 4, **STACK, proj_size=2, layer_norm=True), SEQUENCES),
    "VarGRU": (lambda: nn.VarGRU(3, 2, **STACK), SEQUENCES),
    "VarLSTM": (lambda: nn.VarLSTM(3, 2, **STACK), SEQUENCES),
    "VarSkipGRU": (lambda: nn.VarSkipGRU(3, 2, **STACK), WITH_SKIPS),
    "VarSkipLSTM": (lambda: nn.VarSkipLSTM(3, 2, **STACK), WITH_SKIPS),
    "VecchiaGP": (_vecchia_gp, _floats(2)),
    "ZCANorm": (lambda: nn.ZCANorm(6, 2), _floats(6, 5)),
}
if find_spec("gpytorch"):
    CATALOGUE["GridGP"] = _grid_gp, _floats(1)
    CATALOGUE["GridInterpolationKernel"] = _grid_kernel, _floats(5, 1)
_WRITTEN = {name.partition(",")[0] for name in CATALOGUE}
CATALOGUE |= {
    row.title.replace(" (", ", ").removesuffix(")"): (row.build, _floats(*row.input_shape))
    for row in MODULES
    if row.title.split()[0] not in _WRITTEN
}
GAUSSIAN_PROCESSES = [name for name in CATALOGUE if name.startswith(("Grid", "Vecchia"))]
ADAPTED = "OrthogonalButterfly, adapter"
WITH_STATISTICS = "PCADenoise", "SampledOutput", "ZCANorm"


def trained(name):
    """The module, with no parameter left as it starts."""
    module = CATALOGUE[name][0]()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.rand_like(parameter) / 4
    return module


def output(module, inputs):
    """Its first result, as a tensor."""
    result = module(*inputs)
    return (result[0] if isinstance(result, tuple) else result).to_dense()
