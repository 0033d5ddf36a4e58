"""Run by torchrun. Each process sets its result on a shard beside that on all the data."""

import copy
import pickle
from datetime import timedelta

import pytest
import torch
from catalogue import CATALOGUE, output, trained
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from structops import nn
from structops._testing.rows import Source
from structops._testing.table import OPERATORS
from structops.gp import VecchiaGP
from structops.runtime.rules import as_tuple


class Loss(torch.nn.Module):
    """The module's mean output, after a gain that gives its input a gradient too."""

    def __init__(self, module):
        super().__init__()
        self.module, self.gain = module, torch.nn.Parameter(torch.ones(()))

    def forward(self, x, *others):
        y = output(self.module, (x * self.gain, *others))
        return y if y.dim() == 0 else (y + 0.5).abs().pow(3).mean()


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def check_training(name):
    torch.manual_seed(0)
    whole, inputs = Loss(trained(name)), CATALOGUE[name][1]()
    whole.train(name != "SampledOutput")  # whose noise is each process's own
    shared = copy.deepcopy(whole)
    if name in ("ZCANorm", "PCADenoise"):
        shared.module = getattr(nn, name)(inputs[0].shape[1], 2, process_group=WORLD)
        shared.load_state_dict(whole.state_dict())
    parallel = DistributedDataParallel(shared)
    for _ in range(2):  # DDP complains in the second step of what went wrong in the first
        whole(*inputs).backward()
        parallel(*(x.chunk(2)[RANK] for x in inputs)).backward()
    assert_close(gradients(shared), gradients(whole), msg=lambda text: f"{name}: {text}")
    assert_close(shared.state_dict(), whole.state_dict())


class Operator(torch.nn.Module):
    """A row's function, with its numbers as parameters. It is called on a range of its batch."""

    def __init__(self, row):
        super().__init__()
        self.row, self.args = row, row.sample(Source(torch.float64, batch=(4,)))
        self.numbers = torch.nn.ParameterDict()
        for i, arg in enumerate(self.args):
            if isinstance(arg, torch.Tensor) and arg.is_floating_point():
                self.numbers[str(i)] = arg

    def forward(self, start, length):
        args = [self.numbers.get(str(i), arg) for i, arg in enumerate(self.args)]
        for i, dim in enumerate(self.row.batch_dims(*args)):
            args[i] = args[i] if dim is None else args[i].narrow(dim, start, length)
        outputs = zip(as_tuple(self.row.function(*args)), self.row.output_batch_dims, strict=False)
        return sum((y + 0.5).abs().pow(3).sum() for y, dim in outputs if dim is not None) / length


def check_operator(row):
    whole, shared = Operator(row), Operator(row)
    whole(0, 4).backward()
    parallel = DistributedDataParallel(shared, find_unused_parameters=True)
    parallel(2 * RANK, 2).backward()
    assert_close(gradients(shared), gradients(whole), msg=lambda text: f"{row.title}: {text}")


def check_whitening(sizes):
    torch.manual_seed(0)
    x, g = torch.randn(2, 9, 6, 2) + 100
    whole, shared = nn.ZCANorm(6, 2), copy.deepcopy(nn.ZCANorm(6, 2, process_group=WORLD))
    own = x.split(sizes)[RANK].clone().requires_grad_()
    y, part = whole(x.requires_grad_()), shared(own)
    y.backward(g)
    part.backward(g.split(sizes)[RANK])
    assert_close([part, own.grad], [y.split(sizes)[RANK], x.grad.split(sizes)[RANK]])
    assert_close(shared.state_dict(), whole.state_dict())
    if RANK == 0:  # none of these may wait for the other process
        unpickled = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(shared))))
        with pytest.raises(RuntimeError, match="process_group was lost"):
            unpickled(x)
        assert_close(unpickled.state_dict(), whole.state_dict())
        assert_close(unpickled.eval()(x), whole.eval()(x))
        assert_close(pickle.loads(pickle.dumps(whole)).train()(x), y)
        assert_close(shared.eval()(x), whole.eval()(x))


def check_grid_gp(sizes):
    from gpytorch.kernels import RBFKernel

    from structops.gp import GridGP

    torch.manual_seed(0)
    x = torch.rand(300)
    y = (6 * x).sin() + torch.randn(300) / 10
    whole, shared = (GridGP(RBFKernel(), 24, [(0, 1)], process_group=g) for g in (None, WORLD))
    own = [data.split(sizes)[RANK] for data in (x, y)]
    whole.fit(x, y, steps=4, progress=False).partial_fit(x, y)
    shared.fit(*own, steps=4, progress=False).partial_fit(*own)
    with pytest.raises(ValueError, match="^x must" if RANK else "^x and y must be valid in every"):
        shared.partial_fit(x + RANK, y)
    assert_close(shared.state_dict(), whole.state_dict())
    assert_close(shared.predict(x, True), whole.predict(x, True))


def check_vecchia_gp(sizes, count):
    torch.manual_seed(0)
    x, z = torch.rand(300, 2), torch.rand(300)
    y = (6 * x).sin().sum(1) + z + torch.randn(300) / 10
    whole, shared = (
        VecchiaGP(num_neighbors=count, ard=True, process_group=g) for g in (None, WORLD)
    )
    own = [data.split(sizes)[RANK] for data in (x, y, z)]
    whole.fit(x, y, covariates=z, progress=False)
    shared.fit(*own[:2], covariates=own[2], progress=False)
    with pytest.raises(ValueError, match="^x must" if RANK else "^x and y must be valid in every"):
        shared.fit(x / (1 - RANK), y)
    with pytest.raises(ValueError, match="one form in every process"):
        shared.fit(x, y, noise=z if RANK else None)
    assert_close(shared.state_dict(), whole.state_dict())
    assert_close(shared.predict(x, True, covariates=z), whole.predict(x, True, covariates=z))
    if RANK == 0:  # neither may wait for the other process
        shared.noise = whole.noise = 0.5
        assert_close(shared.log_marginal_likelihood(), whole.log_marginal_likelihood())
        assert_close(shared.predict(x, covariates=z), whole.predict(x, covariates=z))


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    distributed.init_process_group("gloo", timeout=timedelta(minutes=15))
    RANK, WORLD = distributed.get_rank(), distributed.group.WORLD
    for name in CATALOGUE:
        if not name.endswith("GP"):  # those are fitted, and not trained
            check_training(name)
    for row in OPERATORS:
        check_operator(row)
    for sizes in ([2, 7], [9, 0]):
        check_whitening(sizes)
    for sizes in ([100, 200], [0, 300]) * ("GridGP" in CATALOGUE):
        check_grid_gp(sizes)
    for sizes, count in [([100, 200], 10), ([0, 300], 300)]:
        check_vecchia_gp(sizes, count)
    print("agree")
    distributed.destroy_process_group()
