"""Rules of the package's layout that no linter knows."""

import ast
import re
from pathlib import Path

SOURCE = Path(__file__).parents[3] / "torch_ext"


def names_in(node):
    """What a node defines, and what it uses of other objects and modules."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name], []
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return [name], []
        case ast.Attribute(value=ast.Name(id="os")) | ast.Attribute(attr="_asdict" | "_fields"):
            return [], []
        case ast.Attribute(attr=name):
            return [], [name]
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
            return [], [name]
        case ast.ImportFrom(module=module, names=names) if module.split(".")[0] == "torch":
            return [], [*module.split("."), *(each.name for each in names)]
    return [], []


def test_others_private_names_are_used_in_one_package_for_torch_and_one_for_the_trainers():
    ours, used = set(), {}
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            defines, uses = names_in(node)
            ours.update(defines)
            for name in filter(re.compile("_[a-zA-Z]").match, uses):
                used.setdefault(name, set()).add(path.parent.name)
    assert {folder for name in used.keys() - ours for folder in used[name]} == {
        "_compat",
        "trainers",
    }
