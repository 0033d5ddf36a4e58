"""Layers of the butterfly, piecewise and recurrent families under torch's tools for modules."""

import copy
from importlib import import_module

import pytest
import torch
from catalogue import CATALOGUE, output, trained
from support import assert_agree
from torch.nn.utils import prune
from torch.optim import swa_utils

from structops import nn, transforms, twiddle_list_concat

KINDS = "Block", "Butterfly", "Learned", "Monarch", "Orthogonal", "Permutation", "Transform", "Var"
each_module = pytest.mark.parametrize("name", [n for n in CATALOGUE if n.startswith(KINDS)])
each_average = pytest.mark.parametrize(
    "average",
    [
        {},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.999)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
    ],
    ids=["swa", "swa at once", "ema at once", "ema"],
)


@pytest.fixture
def replicate(monkeypatch):
    """`nn.DataParallel`'s own replication, with copies on the CPU in place of those on GPUs."""
    module = import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_get_device_index", lambda index, _: index)
    monkeypatch.setattr(
        module,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach=False: [[x.clone() for x in tensors] for _ in devices],
    )
    return lambda network: module.replicate(network, [0, 1])


@each_module
def test_replicas_give_the_outputs_and_gradients(name, replicate):
    module, inputs = trained(name), CATALOGUE[name][1]()
    replicas, halves = replicate(module), zip(*(x.chunk(2) for x in inputs), strict=True)
    assert not list(replicas[0].parameters())
    found, expected = torch.cat(list(map(output, replicas, halves))), output(module, inputs)
    assert_agree(found, expected, 1e-5)
    if leaves := [p for p in module.parameters() if p.requires_grad]:
        assert_agree(*(torch.autograd.grad(y.abs().sum(), leaves) for y in (found, expected)), 1e-5)


def test_a_replica_draws_noise_steps_and_converts(replicate):
    module, x = nn.VarLSTM(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    results = []
    for each in (module, replicate(module)[1]):
        torch.manual_seed(0)
        each.reset_noise(2)
        results.append([each.step(x[0])[0], each(x)[0], each.to_torch()(x)[0]])
    assert_agree(*results, 0)


def averaged(module, average):
    mean = swa_utils.AveragedModel(module, use_buffers=True, **average)
    for _ in range(20):
        mean.update_parameters(module)
    return mean.module


@each_module
@each_average
def test_the_average_of_a_module_that_stays_put_is_that_module(name, average):
    module, inputs = trained(name), CATALOGUE[name][1]()
    assert_agree(output(averaged(module, average), inputs), output(module, inputs), 1e-4)


@each_average
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_long_permutation_survives_casts_and_averages(average, dtype):
    perm, other = torch.randperm(70_000), nn.Permutation(range(70_000), device="meta")
    other.load_state_dict(nn.Permutation(perm).state_dict(), assign=True)
    for module in (nn.Permutation(perm).to(dtype), other, copy.deepcopy(other).type(dtype)):
        mean = averaged(module, average)
        assert mean(torch.arange(70_000)).equal(perm)
        assert_agree(mean.state_dict()["perm"], perm, 0)


@each_average
def test_the_average_of_a_transform_is_exact(average):
    x = torch.randn(2, 2048)
    assert_agree(averaged(transforms.fft(2048), average)(x), torch.fft.fft(x), 1e-4)


def test_a_permutation_follows_its_buffer():
    module, x = nn.Permutation([0, 1, 2]), torch.arange(3)
    [buffer] = module.buffers()
    buffer.copy_(*nn.Permutation([2, 0, 1]).buffers())  # as DistributedDataParallel does
    assert module(x).tolist() == x[module.perm].tolist() == [2, 0, 1]
    for strict in (False, True):
        assert torch.export.export(module, (x,), strict=strict).module()(x).equal(module(x))
    module.perm = torch.tensor([1, 0, 2])
    assert module(x).tolist() == [1, 0, 2] and next(module.share_memory().buffers()).is_shared()
    assert torch.func.functional_call(module, {"perm": x.flip(0)}, x).tolist() == [2, 1, 0]
    [buffer] = module.buffers()
    buffer.data = buffer.bfloat16()
    with pytest.raises(TypeError, match=r"^perm must not be cast, got torch\.bfloat16"):
        module(x)


@pytest.mark.parametrize(
    ("build", "name", "read"),
    [
        (lambda: nn.Butterfly(4, 6), "twiddle", nn.Butterfly.to_dense),
        (lambda: nn.Monarch(4, 6, 2), "weight1", nn.Monarch.to_dense),
        (lambda: nn.OrthogonalButterfly(6), "angles", nn.OrthogonalButterfly.to_dense),
        (lambda: nn.LearnedNonlin(2), "params", nn.LearnedNonlin.total_variation),
        (lambda: nn.Block2x2DiagProduct(4), "factors.1.ABCD", twiddle_list_concat),
        (lambda: nn.Block2x2DiagProduct(4), "factors.0.ABCD", lambda m: m(torch.eye(4))),
    ],
)
def test_a_pruned_weight_is_read_as_it_is_now(build, name, read):
    module, (owner, _, own) = build(), name.rpartition(".")
    plain = copy.deepcopy(module)
    part = prune.random_unstructured(module.get_submodule(owner), own, 0.25)
    with torch.no_grad():
        values = part.get_parameter(f"{own}_orig").normal_()
        plain.get_parameter(name).copy_(values * part.get_buffer(f"{own}_mask"))
    assert_agree(read(module), read(plain), 0)
