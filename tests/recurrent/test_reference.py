"""Against inputs and outputs of NeuroNLP2, which are kept outside the repository."""

import pytest
import torch
from support import ROOT
from torch.utils._pytree import tree_leaves

import structops

FILE = ROOT.parent / "shared" / "reference" / "recurrent.pt"
CASES = torch.load(FILE, weights_only=True) if FILE.exists() else [None]


@pytest.mark.skipif(not FILE.exists(), reason="the reference values are not beside the checkout")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case and case["name"])
def test_outputs_and_gradients(case, each_backend):
    parameters = {}
    if "init" in case:
        kind = getattr(structops.nn, case["name"].removeprefix("nn."))
        function = kind(**case["init"], dtype=torch.float64).eval()
        function.load_state_dict(case["state_dict"])
        parameters = dict(function.named_parameters())
    else:
        function = getattr(structops, case["name"])
    outputs = tree_leaves(function(*case["args"], **case["kwargs"]))
    given = tree_leaves((case["args"], case["kwargs"]))
    leaves = [x for x in given if x is not None and x.requires_grad]
    grads = torch.autograd.grad(outputs, [*leaves, *parameters.values()], case["cotangents"])
    expected = [*case["outputs"], *case["input_grads"]]
    expected += [case["parameter_grads"][name] for name in parameters]
    torch.testing.assert_close([*outputs, *grads], expected, rtol=1e-8, atol=1e-12)
