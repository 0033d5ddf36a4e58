"""What macOS and Windows need: no POSIX-only import, and a derivation that runs without a build."""

from support import environment, python

# torch and its dependencies are imported first, since they have their own ways on each system.
AS_ON_WINDOWS = """
import importlib, os, pkgutil, sys, warnings
import matplotlib.figure, rich.console, rich.progress, torch, torch._dynamo
if importlib.util.find_spec("gpytorch"):
    import gpytorch
if importlib.util.find_spec("transformers"):
    from transformers import Trainer
for name in ("fcntl", "grp", "pwd", "resource", "termios", "tty", "pty", "syslog"):
    sys.modules[name] = None
for name in ("fork", "getuid", "geteuid", "register_at_fork", "uname", "sched_getaffinity"):
    vars(os).pop(name, None)
sys.platform = "win32"

import structops
optional = {"structops.gp": "gpytorch", "structops.trainer": "transformers"}
skip = ("structops.__main__", *(k for k, needed in optional.items() if needed not in sys.modules))
for module in pkgutil.walk_packages(structops.__path__, "structops."):
    if not module.name.startswith(skip):
        importlib.import_module(module.name)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(structops.hadamard_transform(torch.ones(4)).tolist())
print(*(warning.message for warning in caught))
"""


def test_it_imports_and_runs_without_what_only_posix_has(tmp_path):
    env = environment(STRUCTOPS_CACHE_DIR=tmp_path, STRUCTOPS_PREBUILT_DIR=tmp_path)
    result, warning = python("-c", AS_ON_WINDOWS, env=env).stdout.split("\n", 1)
    assert result == "[4.0, 0.0, 0.0, 0.0]" and "not built on Windows" in warning
