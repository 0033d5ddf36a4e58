import json
from dataclasses import replace

import pytest
import torch
from support import environment, needs_gpu, python, threads

from structops._bench import butterfly, sweep
from structops._cli.main import main
from structops._testing import table
from structops.runtime.loader import find_kernel, loaded_kernels


def test_check_is_the_default(capsys, monkeypatch):
    monkeypatch.setattr(table, "OPERATORS", table.OPERATORS[:1])
    assert main([]) == 0
    out, progress = capsys.readouterr()
    assert "butterfly_multiply" in progress and "kernel" in out and "All operators agree" in out


@pytest.mark.parametrize("name", ["butterfly_multiply", "butterfly_multiply_vjp"])
@pytest.mark.parametrize("factor", [1.0001, torch.nan])
def test_check_fails_on_a_wrong_kernel(name, factor, capsys, monkeypatch):
    kernel = find_kernel("butterfly", name, "cpu")

    def wrong(*args):
        result = kernel(*args)
        return (
            result * factor if isinstance(result, torch.Tensor) else (result[0] * factor, result[1])
        )

    monkeypatch.setitem(loaded_kernels, (name, "cpu"), wrong)
    monkeypatch.setattr(table, "OPERATORS", table.OPERATORS[:1])
    assert main(["check", "butterfly", "--device", "cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_without_a_compiler(tmp_path):
    env = environment(CXX=tmp_path / "absent", STRUCTOPS_PREBUILT_DIR=tmp_path)
    checked = python("-m", "structops", "check", "piecewise", env=env)
    assert " derivation " in checked.stdout and " kernel " not in checked.stdout
    report = python("-m", "structops", "doctor", env=env, status=1).stdout
    assert "FIX" in report and "Install g++" in " ".join(report.split())
    for command in ("bench", "build"):
        error = python("-m", "structops", command, env=env, status=1).stderr
        assert "error: " in error and "Traceback" not in error


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(topic in report for topic in ("compiler", "torch", "vector width", "CUDA", "cache"))
    assert "butterfly, CPU" in report


def test_bench_writes_results_and_a_plot(tmp_path, capsys, monkeypatch):
    cases = [case for case in butterfly.cases("cpu") if case.label == "(256, 1024)"]
    monkeypatch.setattr(butterfly, "cases", lambda device: cases)
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    with threads(2):
        options = ["--quick", "--device", "cpu", "--threads", "1"]
        assert main(["bench", "butterfly", *options, *files]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert set(results["machine"]) == {"cpu", "vector_width", "threads", "torch", "compiler"}
    assert results["machine"]["threads"] == 1
    assert set(results["cases"][0]["times"]) == {"structops", "dense", "derivation", "FFT", "clone"}
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "forward + backward" in capsys.readouterr().out
    work, twiddles = results["cases"][0]["roofline"], 10 * 512 * 4
    assert (work["bytes"], work["multiply_adds"]) == (4 * (2**19 + twiddles), 256 * twiddles)


def test_sweep_lists_the_points_where_a_peer_is_ahead(tmp_path, capsys, monkeypatch):
    (row,) = table.rows_of("piecewise")
    monkeypatch.setattr(table, "OPERATORS", [replace(row, peer=row.oracle)])
    clock = {"structops": 2.0, "derivation": 3.0, "torch": 1.0}
    monkeypatch.setattr(
        sweep, "_timed", lambda steps: {k: clock[k] for k in steps if steps[k]() is not None}
    )
    options = ["--device", "cpu", "--points", "2", "--json", str(tmp_path / "out.json")]
    assert main(["sweep", *options]) == 0
    assert "Plain torch is faster at 2 of 2 points" in capsys.readouterr().out
    results = json.loads((tmp_path / "out.json").read_text())
    assert [point["seconds"] for point in results["slower"]] == [clock] * 2
    assert results["growth"][0]["operator"] == "learned_nonlin"


WITHOUT_EXTRAS = """
import sys
extras = "hypothesis nbdev fastcore gpytorch linear_operator sklearn transformers peft"
sys.modules.update(dict.fromkeys(extras.split()))
from structops._cli import commands
from structops._cli.main import main
every = commands.cases_of
commands.cases_of = lambda *args: [c for c in every(*args) if c.label == "(256, 1024)"]
sys.exit(main())
"""


def test_the_commands_need_only_the_declared_dependencies():
    assert "vector width" in python("-c", WITHOUT_EXTRAS, "doctor").stdout
    assert "(256, 1024)" in python("-c", WITHOUT_EXTRAS, "bench", "--quick").stdout


@needs_gpu
def test_check_and_bench_on_a_gpu(tmp_path, capsys):
    assert main(["check", "--device", "cuda:0"]) == 0
    assert " derivation " not in capsys.readouterr().out
    assert main(["bench", "--quick", "--json", str(tmp_path / "out.json")]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["machine"]["gpu"] and results["cases"][0]["label"] == "(8192, 4096)"


@pytest.mark.parametrize(
    "argv",
    [
        ["fly"],
        ["bench", "moth"],
        ["bench", "--json", "no/such/folder.json"],
        ["bench", "--plot", "plot.txt"],
        ["bench", "--threads", "0"],
        ["bench", "--threads", "4097"],
        ["sweep", "--points", "100001"],
        ["bench", "--device", "cuda:99"],
        ["check", "--device", "gpu"],
        ["build", "--device", "meta"],
    ],
    ids=" ".join,
)
def test_a_wrong_command_line_is_refused_before_any_work(argv, capsys):
    with pytest.raises(SystemExit) as caught:
        main(argv)
    assert caught.value.code == 2 and argv[-1] in capsys.readouterr().err
