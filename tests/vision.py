"""torchvision and timm, for their architectures.

PyPI's torchvision cannot load its extension beside a CPU-only torch. Importing it then fails, and
so does importing any model of transformers. So the Makefile installs the two off the path, and here
we declare the operators that the import expects. No test calls them.
"""

import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.modeling_utils")  # first, so that it does without them
sys.path.append(str(Path(sys.prefix, "vision")))
if torch.version.cuda is None and "+cpu" in torch.__version__:
    for name in ("nms", "qnms"):
        schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
        torch.library.define(f"torchvision::{name}", schema)

torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
