"""Under `auto`, kernels pass a self-test before their first use on a GPU. Here that is emulated."""

import shutil
import warnings
from types import SimpleNamespace

import pytest
import torch
from emulation import emulated
from support import assert_agree, kernels_run_by, needs_gpu

import structops
from structops._cli.main import main
from structops._testing.selftest import first_mismatch
from structops.runtime import selftest
from structops.runtime.toolchain import Target, families

X, PARAMS = torch.linspace(-3, 3, 12).view(4, 3), torch.linspace(0, 1, 15).view(3, 5)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Sources whose forward is right, and whose backward loses the terms of its sums."""
    root = shutil.copytree(Target("piecewise").root, tmp_path_factory.mktemp("faulty") / "csrc")
    file = root / "common/cuda/reduce.cuh"
    text = file.read_text()
    assert "atomicAdd(total, value);" in text
    file.write_text(text.replace("atomicAdd(total, value);", "atomicAdd(total, value / 2);"))
    return root


@pytest.fixture
def gpu(tmp_path, monkeypatch, native_unless_told_otherwise):
    """CPU tensors count as those of a GPU that nothing has been tested on, under `auto`."""
    gpu = SimpleNamespace(name="An emulated GPU", capturing=False, tests=0, folder=tmp_path)

    def counted(*args):
        gpu.tests += 1
        return first_mismatch(*args)

    pretended = {
        "get_device_name": lambda _: gpu.name,
        "get_device_capability": lambda _: (9, 0),
        "is_current_stream_capturing": lambda: gpu.capturing,
        "synchronize": lambda _: None,
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr("structops._testing.selftest.first_mismatch", counted)
    monkeypatch.setattr(selftest, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(selftest, "_verdicts", {})
    monkeypatch.setattr(selftest, "cache_folders", lambda: iter([tmp_path]))
    with structops.backend("auto"):
        yield gpu


def step():
    params = PARAMS.clone().requires_grad_()
    y = structops.learned_nonlin(X, params, 1)
    return y, *torch.autograd.grad(y.square().sum(), params)


def runs_the_kernels():
    return "learned_nonlin_vjp" in kernels_run_by(step)


def start_again():
    selftest._verdicts.clear()


@pytest.mark.parametrize("family", families())
def test_the_sources_as_they_are_pass_and_leave_the_random_state(family):
    before = torch.get_rng_state()
    with emulated(family, finds_races=False) as state:
        assert first_mismatch(family, torch.device("cpu")) == ""
    assert state.launches > 0 and torch.get_rng_state().equal(before)


def test_it_runs_once_for_each_kind_of_gpu(gpu):
    with emulated("piecewise"), warnings.catch_warnings():
        warnings.filterwarnings("error", "structops")
        step()
        start_again()
        assert runs_the_kernels() and gpu.tests == 1
        gpu.name = "Another GPU"
        start_again()
        step()
        assert gpu.tests == 2
        for file in gpu.folder.iterdir():
            file.write_bytes(b"pas\xff")
        start_again()
        assert runs_the_kernels() and gpu.tests == 3


def test_a_planted_fault_means_the_derivation_and_one_warning(gpu, faulty, capsys):
    with structops.backend("torch"):
        expected = step()
    with emulated("piecewise", faulty):
        with structops.backend("native"):
            assert not step()[1].allclose(expected[1], rtol=0.1) and gpu.tests == 0
        for _ in range(2):
            start_again()
            with pytest.warns(RuntimeWarning, match="learned_nonlin .* Please report") as warned:
                assert_agree([*step(), *step()], [*expected, *expected], 0)
            assert len(warned) == 1 and gpu.tests == 1
        assert main(["check", "piecewise", "--quick", "--device", "cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_it_waits_for_the_end_of_a_capture(gpu):
    with emulated("piecewise"):
        gpu.capturing = True
        assert not runs_the_kernels() and gpu.tests == 0
        gpu.capturing = False
        step()
        gpu.capturing = True
        start_again()
        assert runs_the_kernels() and gpu.tests == 1


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.filterwarnings("ignore:structops runs its piecewise")
def test_the_callers_modes_do_not_change_the_verdict(context, gpu, faulty):
    for root, verdict in [(None, "passed"), (faulty, "failed: learned_nonlin")]:
        gpu.name = verdict
        start_again()
        with emulated("piecewise", root), context():
            structops.learned_nonlin(X, PARAMS, 1)
        assert selftest.recalled("piecewise", X.device).startswith(verdict)


@pytest.mark.parametrize(
    ("error", "remembered"), [(torch.OutOfMemoryError, False), (torch.AcceleratorError, True)]
)
def test_only_a_fault_of_the_device_is_remembered(error, remembered, gpu, monkeypatch):
    def failing(*_):
        raise error("its own words")

    monkeypatch.setattr("structops._testing.selftest.first_mismatch", failing)
    with emulated("piecewise"), pytest.warns(RuntimeWarning, match="its own words"):
        assert not runs_the_kernels()
    assert bool(selftest.recalled("piecewise", X.device)) == remembered


@needs_gpu
@pytest.mark.parametrize("family", families())
def test_it_passes_on_a_real_gpu(family):
    before = torch.cuda.get_rng_state()
    assert first_mismatch(family, torch.device("cuda", 0)) == ""
    assert torch.cuda.get_rng_state().equal(before)
