"""The two sampled losses, and the module that draws their noise."""

import copy
import math
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_agree, kernels_run_by, needs_gpu
from torch.nn.utils import prune
from torch.optim import swa_utils

from structops import nce_loss, sampled_softmax_loss
from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops.affine.sampled import draw_words, log_probability
from structops.nn import SampledOutput

COUNTS = [50, 0, 30, 0.5, 18]
each_loss = pytest.mark.parametrize("loss", ["nce", "sampled_softmax"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("noise_shape", [(2, 3, 6), (6,), (3, 1), ()], ids=str)
def test_the_losses_are_torchs_cross_entropies(reduction, noise_shape):
    randn = Source(torch.float64).randn
    s, log_q = randn(2, 3, 6), randn(*noise_shape)
    reduce = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction]
    truth = torch.eye(6).double()[0].expand_as(s)
    each = F.binary_cross_entropy_with_logits(s - 2 - log_q - math.log(5), truth, reduction="none")
    assert_agree(nce_loss(s, log_q, log_norm=2, reduction=reduction), reduce(each.sum(-1)))
    each = F.cross_entropy((s - log_q).mT, truth.mT, reduction="none")
    assert_agree(sampled_softmax_loss(s, log_q, reduction=reduction), reduce(each))


@pytest.mark.parametrize("function", [nce_loss, sampled_softmax_loss])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_finite_at_ten_thousand(function, dtype):
    s = torch.cartesian_prod(*[torch.tensor([-1e4, 1e4], dtype=dtype)] * 3)
    found, _ = differentiate(function, (s, torch.full_like(s, -9)))
    assert all(x.isfinite().all() for x in found) and found[0] > 4e3
    with pytest.raises(ValueError, match=r"^reduction must be one of"):
        function(s, s, reduction="max")


@pytest.mark.parametrize("offset", [-1e6, 3e4])
def test_an_offset_in_the_scores_costs_no_digits(offset):
    s, log_q = (Source().randn(9, 6) + offset) - offset, Source(seed=1).randn(9, 6)
    for raw, clean in [
        (partial(nce_loss, log_norm=offset + 0.3), partial(nce_loss, log_norm=0.3)),
        (sampled_softmax_loss, sampled_softmax_loss),
    ]:
        expected, grads = differentiate(clean, (s, log_q))
        assert_agree(differentiate(raw, (s + offset, log_q), grads)[0], expected, 1e-6)


def build(**options):
    torch.manual_seed(0)
    module = SampledOutput(4, COUNTS, num_samples=7, dtype=torch.float64, **options)
    return module, torch.randn(2, 3, 4).double(), torch.randint(5, (2, 3))


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


@each_loss
def test_training_is_the_sampled_loss_of_its_draws(loss, each_backend):
    module, hidden, target = build(loss=loss)
    words = torch.cat([target[..., None], seeded(draw_words, module.edges, (2, 3, 7))], -1)
    assert (words[..., 1:] == words[..., :1]).any()  # accidental hits
    scores = module.linear(hidden).gather(-1, words)
    log_q = torch.tensor([50, 0.5, 30, 0.5, 18]).double().div(99).log()[words]
    nce = nce_loss(scores, log_q, log_norm=math.log(5))
    expected = nce if loss == "nce" else sampled_softmax_loss(scores, log_q)
    found, parameters = seeded(module, hidden, target), list(module.parameters())
    assert_agree(found, expected)
    assert_agree(*(torch.autograd.grad(y, parameters) for y in (found, expected)))
    assert kernels_run_by(lambda: module(hidden, target)) == ["index_linear"] * (
        each_backend == "native"
    )


def test_draws_follow_the_counts():
    seen = seeded(draw_words, build()[0].half().edges, [400_000]).bincount()
    expected = torch.tensor([50, 0.5, 30, 0.5, 18]) / 99 * 400_000
    assert ((seen - expected).abs() < 4 * expected.sqrt()).all()


def noise_of(module):
    return module.edges.diff().double() / 2**62


def assert_noise(module, counts, tolerance=1e-9):
    """Every word's probability, each relative to itself."""
    counts = torch.as_tensor(counts, dtype=torch.float64)
    torch.testing.assert_close(noise_of(module), counts / counts.sum(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("scale", [2.0**-1060, 1e-9, 1 / 1000, 1, 1e305])
def test_only_the_ratios_of_counts_matter(scale):
    counts = [scale * count for count in (900, 0, 60, 30, 10)]
    assert_noise(SampledOutput(4, counts), [900, 10, 60, 30, 10])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.uint8])
def test_counts_in_any_dtype(dtype):
    counts = torch.tensor([96, 0, 24, 8]) / (128 if dtype.is_floating_point else 1)
    assert_noise(SampledOutput(4, counts.to(dtype), dtype=torch.bfloat16), [96, 8, 24, 8])
    assert_noise(SampledOutput(4, torch.zeros(3, dtype=dtype)), [1, 1, 1])


@each_loss
@pytest.mark.parametrize("ignore_index", [0, 1, 4])
def test_the_ignored_word_is_no_part_of_the_noise(loss, ignore_index):
    """The loss is that of a vocabulary without it, and the other rare word is a target."""
    kept = [word for word in range(5) if word != ignore_index]
    counts = torch.full((5,), 1e30).index_copy(0, torch.tensor(kept), torch.tensor([6.0, 0, 2, 2]))
    module = SampledOutput(4, counts, loss=loss, ignore_index=ignore_index, dtype=torch.float64)
    assert_noise(module, counts.clamp(min=2).index_fill(0, torch.tensor(ignore_index), 0))
    hidden, target = torch.randn(20, 4).double(), torch.arange(20) % 5
    counted = target != ignore_index
    words = torch.cat([target[:, None], seeded(draw_words, module.edges, (20, 100))], 1)[counted]
    scores, log_q = module.linear(hidden[counted]).gather(1, words), noise_of(module).log()[words]
    of_scores = partial(nce_loss, log_norm=math.log(5)) if loss == "nce" else sampled_softmax_loss
    found = seeded(module, hidden, target)
    assert_agree(found, of_scores(scores, log_q))
    found.backward()
    for grad in module.linear.weight.grad, module.linear.bias.grad:
        assert grad.isfinite().all() and not grad[ignore_index].any()


def test_unseen_words_get_at_most_half_of_the_noise():
    assert_noise(
        SampledOutput(4, [5000, 3000, 2000] + [0] * 1000), [5000, 3000, 2000] + [10] * 1000
    )


def test_the_noise_follows_the_buffer_and_ignore_index():
    module = SampledOutput(4, [1, 2, 5])
    assert module.edges is module.edges
    module.load_state_dict(SampledOutput(4, [4, 3, 1]).state_dict())
    assert_noise(copy.deepcopy(module), [4, 3, 1])
    assert_noise(module, [4, 3, 1])
    module.ignore_index = 1
    assert_noise(module, [4, 0, 1])
    module.reset_parameters()
    assert_noise(module, [1, 0, 5])
    module.log_counts.data.copy_(torch.zeros(3))
    assert_noise(module, [1, 0, 1])
    with torch.inference_mode():
        assert_noise(SampledOutput(4, [1, 2]), [1, 2])


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_of_edges_loads_without_the_ignored_word(assign):
    model = torch.nn.Sequential(SampledOutput(4, [1] * 4, ignore_index=0))
    state = {name: x for name, x in model.state_dict().items() if "linear" in name}
    state["0.edges"] = torch.tensor([0, 12, 13, 14, 16]) * 2**58
    model.load_state_dict(state, assign=assign)
    assert_noise(model[0], [0, 1, 1, 2])
    assert "0.edges" in state


def test_a_pickle_of_edges_loads():
    module, edges = SampledOutput(4, [1] * 3), torch.tensor([0, 1, 2, 4]) * 2**60
    del module.log_counts, module._initial
    module._edges = edges.flip(0).neg() + 2**62
    module._buffers.update(edges=edges)
    loaded = pickle.loads(pickle.dumps(module))
    assert_noise(loaded, [1, 1, 2])
    loaded.reset_parameters()
    assert_noise(loaded, [2, 1, 1])


def by_swa_utils(module, **options):
    average = swa_utils.AveragedModel(module, use_buffers=True, **options)
    for _ in range(5):
        average.update_parameters(module)
    return average.module


def by_state_dict(module):
    average = copy.deepcopy(module)
    for _ in range(5):
        for name, value in average.state_dict().items():
            value.copy_(0.9998 * value + (1 - 0.9998) * module.state_dict()[name])
    return average


KEEPERS = {
    "swa": by_swa_utils,
    "swa, foreach": partial(by_swa_utils, multi_avg_fn=swa_utils.get_swa_multi_avg_fn()),
    "ema": partial(by_swa_utils, avg_fn=swa_utils.get_ema_avg_fn(0.999)),
    "ema, foreach": partial(by_swa_utils, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999)),
    "ema of the state": by_state_dict,
    "ema in bfloat16": lambda module: by_state_dict(module.bfloat16()),
    "casts": lambda module: module.half().double().to(torch.bfloat16).type(torch.float32),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_averages_and_casts_leave_a_million_words_their_noise(name):
    counts = 1 / torch.arange(1, 10**6 + 1, dtype=torch.float64) ** 1.1
    module = SampledOutput(1, counts, ignore_index=0)
    kept, counts[0] = KEEPERS[name](module), 0
    assert_noise(kept, counts)
    module.load_state_dict(kept.state_dict())
    assert_noise(module, counts)


@pytest.mark.parametrize("training", [False, True])
def test_a_replica_of_data_parallel(training):
    def broadcast(tensors, devices, detach=False):
        return [[x.clone() for x in tensors] for _ in devices]

    module, *args = build(ignore_index=0)
    expected = seeded(module.train(training), *args)
    replicate = torch.nn.parallel.replicate
    with mock.patch.dict(replicate.__globals__, _broadcast_coalesced_reshape=broadcast):
        _, replica = replicate(module, [0, 1])
    found, parameters = seeded(replica, *args), list(module.parameters())
    assert not list(replica.parameters())
    assert_agree(found, expected)
    assert_agree(*(torch.autograd.grad(y, parameters) for y in (found, expected)))


@pytest.mark.parametrize("ignore_index", [-100, 0, 2])
def test_evaluation_is_exact_and_ignored_positions_do_not_count(ignore_index):
    module, hidden, target = build(ignore_index=ignore_index)
    target[0, 1] = target[1, 2] = ignore_index
    expected = F.cross_entropy(module.linear(hidden).mT, target, ignore_index=ignore_index)
    assert_agree(module.eval()(hidden, target), expected)
    for training in (False, True):
        module.train(training)
        spoiled = hidden.masked_fill(target[..., None] == ignore_index, math.nan)
        found, clean = (seeded(differentiate, module, (x, target))[0] for x in (spoiled, hidden))
        assert_agree(found, clean, 0)
        module(spoiled, torch.full_like(target, ignore_index)).backward()
        assert not any(x.grad.any() for x in module.parameters())


def test_more_than_2_to_the_24_words():
    V = 2**24 + 5
    counts = torch.zeros(V)
    counts[0], counts[-1] = 1, V - 1
    module = SampledOutput(1, counts, sparse=True)
    words = seeded(draw_words, module.edges, [20_000])
    assert abs((words == V - 1).float().mean() - 0.5) < 0.02 and len(words.unique()) > 9000
    found = log_probability(module.edges, torch.tensor([0, V - 2]), torch.float64)
    assert_agree(found, torch.full((2,), -math.log(2 * V - 2), dtype=torch.float64), 1e-9)
    hidden, target = torch.zeros(2, 1), torch.tensor([V - 1, 3])
    module(hidden, target).backward()
    assert module.linear.bias.grad.coalesce().indices().max() == V - 1
    with torch.no_grad():
        assert_agree(
            module.eval()(hidden, target), -module.linear.bias.log_softmax(0)[target].mean(), 1e-5
        )


def test_what_every_module_promises():
    module, *args = build()
    loaded = SampledOutput(4, [1] * 5, num_samples=7, dtype=torch.float64)
    loaded.load_state_dict(module.state_dict())
    with torch.device("meta"):
        late = SampledOutput(4, COUNTS, num_samples=7).double()
    assert late(*(x.to("meta") for x in args)).is_meta
    torch.manual_seed(0)
    late.to_empty(device="cpu").reset_parameters()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(module, tuple(args)).module()
    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    for other in loaded, late, compiled, exported, *copies:
        assert_agree(seeded(other, *args), seeded(module, *args))
    assert_agree(compiled.eval()(*args), module(*args))
    assert "num_samples=7, loss='nce'" in repr(module) and "out_features=5" in repr(module)


@pytest.mark.parametrize("training", [False, True])
def test_half_precision_and_autocast(training):
    module, hidden, target = build()
    expected = seeded(module.train(training), hidden, target)
    with torch.autocast("cpu"):
        cast = seeded(module.float(), hidden.bfloat16(), target)
    halved = seeded(module.bfloat16(), hidden.bfloat16(), target)
    assert (cast.dtype, halved.dtype) == (torch.float32, torch.bfloat16)
    assert_agree([cast.double(), halved.double()], [expected] * 2, 2**-6)


@needs_gpu
def test_on_a_gpu():
    module, *args = build()
    expected, args = module.eval()(*args), [x.cuda() for x in args]
    assert_agree(module.cuda()(*args).cpu(), expected)
    module.train()(*args).backward()
    assert module.linear.weight.grad.isfinite().all()


@pytest.mark.parametrize("training", [False, True])
def test_bad_calls(training):
    module, hidden, target = build()
    for args, error, name in [
        ((hidden[..., 1:], target), ValueError, "hidden"),
        ((hidden.float(), target), TypeError, "hidden"),
        ((hidden, target.T), ValueError, "target"),
        ((hidden, target.double()), TypeError, "target"),
        ((hidden, target - 5), IndexError, "target"),
        ((hidden, target + 5), IndexError, "target"),
    ]:
        with pytest.raises(error, match=f"^{name} must .* got"):
            module.train(training)(*args)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(
            ("counts", x, ValueError)
            for x in ([], [[1]], [1, -1], [math.nan], [math.inf], [10**400], 3)
        ),
        *(("counts", x, TypeError) for x in (None, "many", {"a": 1}, [1j])),
        *(("num_samples", x, ValueError) for x in (0, 2**28 + 1)),
        ("loss", "softmax", ValueError),
        ("ignore_index", None, TypeError),
        *(("in_features", x, ValueError) for x in (0, 2**28 + 1)),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got"):
        SampledOutput(**{"in_features": 4, "counts": COUNTS, name: value})


def test_a_vocabulary_that_is_too_large_or_all_ignored():
    for counts in range(2**40), torch.ones(1).expand(2**40), torch.empty(2**40, device="meta"):
        with pytest.raises(ValueError, match=r"^len\(counts\) must be at most"):
            SampledOutput(4, counts)
    with pytest.raises(ValueError, match=r"^counts must have a word other than ignore_index"):
        SampledOutput(4, [3], ignore_index=0)


@each_loss
@pytest.mark.parametrize("sparse", [False, True])
def test_shared_samples_give_what_the_same_draws_for_each_position_do(loss, sparse):
    options = {"num_samples": 4, "loss": loss, "sparse": sparse, "ignore_index": 3}
    shared = SampledOutput(6, COUNTS, shared_samples=True, **options).double()
    each = SampledOutput(6, COUNTS, **options).double()
    each.load_state_dict(shared.state_dict())
    x, target = torch.randn(2, 3, 6).double().requires_grad_(), torch.tensor([[0, 1, 3], [4, 2, 0]])
    results, shapes = [], []

    def draw(_, shape):
        shapes.append(shape)
        return torch.tensor([2, 0, 2, 4]).expand(shape)

    for module in (shared, each):
        with mock.patch("structops.affine.sampled.draw_words", draw):
            value = module(x, target)
        grads = torch.autograd.grad(value, [x, *module.parameters()])
        assert grads[1].is_sparse == sparse
        results.append([value, *(grad.to_dense() for grad in grads)])
    assert shapes == [(4,), (6, 4)] and "shared_samples=True" in repr(shared)
    assert_agree(*results)


def test_shared_samples_when_pruned_compiled_and_in_half_precision():
    module = SampledOutput(6, COUNTS, shared_samples=True)
    x, target = torch.randn(7, 6), torch.tensor([0, 1, 2, 3, 4, 0, -100])

    def loss(function, x):
        torch.manual_seed(0)
        return function(x, target).float()

    expected = loss(module, x)
    assert_agree(loss(torch.compile(module, fullgraph=True, backend="eager"), x), expected, 1e-6)
    assert_agree(loss(copy.deepcopy(module).bfloat16(), x.bfloat16()), expected, 2e-2)
    with torch.autocast("cpu"):
        assert_agree(loss(module, x), expected, 2e-2)
    prune.identity(module.linear, "weight")
    module.linear.weight_orig.data.zero_()
    assert loss(module, x).equal(loss(module, 0 * x))
    with pytest.raises(TypeError, match=r"^shared_samples must be a bool"):
        SampledOutput(6, COUNTS, shared_samples=1)
