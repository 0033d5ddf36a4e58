"""The two sampled losses, and the module that draws their noise."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_agree, kernels_run_by, needs_gpu

from structops import nce_loss, sampled_softmax_loss
from structops.affine.sampled import draw_words, log_probability
from structops.nn import SampledOutput
from structops.tools.check import differentiate
from structops.tools.rows import Source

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
    log_q = torch.tensor([50, 1, 30, 1, 18]).double().div(100).log()[words]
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
    expected = torch.tensor([50, 1, 30, 1, 18]) * 4000
    assert ((seen - expected).abs() < 4 * expected.sqrt()).all()


@pytest.mark.parametrize("ignore_index", [-100, 2])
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
    counts[-1] = V - 1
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
        *(("counts", x, ValueError) for x in ([], [[1]], [1, -1], [math.nan], [math.inf], 3)),
        *(("counts", x, TypeError) for x in (None, "many", {"a": 1}, [1j])),
        ("num_samples", 0, ValueError),
        ("loss", "softmax", ValueError),
        ("ignore_index", None, TypeError),
        ("in_features", 0, ValueError),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got"):
        SampledOutput(**{"in_features": 4, "counts": COUNTS, name: value})
