"""torch may change a private name in any release, so the package leans on few."""

import ast
import re

import torch
from support import ROOT

USED = {
    # torch._C's sets of dispatch keys say what intercepts a call, and let a call skip a layer.
    "_C",
    "_dispatch_tls_local_include_set",
    "_SetExcludeDispatchKeyGuard",
    "_current_level",  # whether forward mode is on
    "_schema",  # an operator's argument names, and which it writes to
    "_version",  # whether a tensor has been changed in place
    "_base",  # whether a tensor is a view
    "_unsafe_view",  # a view that autograd takes for a new tensor
    "_make_wrapper_subclass",  # a tensor without memory
    "_python_dispatch",  # the module of TorchDispatchMode
    "_apply",  # what `Module.to` calls
    "_load_from_state_dict",  # unlike a hook, it reaches modules that are already pickled
    "_forward_pre_hooks",  # the hooks of pruning and weight normalisation
    "_orig_mod",  # the module inside a compiled one
}
OBJECTS = torch.Tensor, torch.nn.Module(), torch.ops.aten.add.Tensor
ATTRIBUTES = {name for thing in OBJECTS for name in dir(thing)} | {"_orig_mod"}


def private_names(source):
    """Those in a path that starts in torch, and the attributes of tensors, modules, operators."""
    nodes, roots, paths = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
            if path.split(".")[0] == "torch":
                roots.add(alias.asname or alias.name.split(".")[0])
                paths.append(path)
    for node in nodes:
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr"),
                    args=[owner, ast.Constant(value=name), *_],
                )
            ):
                in_torch = re.fullmatch(r"(\w+)[\w.]*", ast.unparse(owner))
                paths += [name] * (name in ATTRIBUTES or bool(in_torch and in_torch[1] in roots))
            case ast.ClassDef(body=body):
                paths += ATTRIBUTES & {getattr(item, "name", "") for item in body}
    return {name for path in paths for name in path.split(".") if re.match("_[^_]", name)}


def test_the_count_sees_each_way_to_use_one():
    source = """
from torch.fx import _a
from torch._b import c
c._d, torch.e, getattr(c, "_f"), x._grad, x._own
class M:
    def _get_name(self): ...
"""
    assert private_names(source) == {"_a", "_b", "_d", "_f", "_grad", "_get_name"}


def test_the_package_uses_fewer_than_15():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "structops").rglob("*.py"))
    assert set().union(*map(private_names, sources)) == USED
    assert len(USED) < 15
