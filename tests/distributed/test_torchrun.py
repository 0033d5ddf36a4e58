"""Two gloo processes, launched as users launch them."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from support import ROOT, environment, python

from structops.nn import ZCANorm
from structops.runtime.toolchain import families

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")


def torchrun(script, **settings):
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    env = environment(STRUCTOPS_BACKEND="native", PYTHONPATH=path, **settings)
    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    return python("-m", "torch.distributed.run", *options, script, env=env)


@pytest.mark.parametrize("cache", ["warm", pytest.param("cold", marks=pytest.mark.full)])
def test_shards_give_the_whole_datas_answer(cache, tmp_path):
    empty = dict.fromkeys(["STRUCTOPS_CACHE_DIR", "STRUCTOPS_PREBUILT_DIR"], tmp_path)
    empty["STRUCTOPS_CXXFLAGS"] = "-O0"  # as every family is built
    result = torchrun(Path(__file__).with_name("worker.py"), **(empty if cache == "cold" else {}))
    assert result.stdout.count("agree") == 2
    if cache == "cold":
        assert sorted(re.findall(r"building the (\w+) kernels", result.stderr)) == families()


@pytest.mark.full
def test_the_guides_script_learns(tmp_path):
    cells = json.loads((ROOT / "nbs/distributed.ipynb").read_text(encoding="utf-8"))["cells"]
    text = "".join(line for cell in cells for line in cell["source"])
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    losses = re.findall(r"loss (\d+\.\d{3})", torchrun(tmp_path / "train.py").stdout)
    assert len(losses) == 2 and max(map(float, losses)) < 0.2


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match=r"^process_group must be a ProcessGroup, got bool"):
        ZCANorm(4, process_group=True)
