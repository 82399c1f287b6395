"""No module uses another's private name: one that starts with an underscore.

A module may be private (`jmoe._checks`). That hides it from users, and not from the rest of jmoe.
"""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: The standard library's, which are public in spite of the underscore.
PUBLIC = {"_asdict", "_exit", "_fields", "_replace"}
#: MaxText's and sglang-jax's. Each adapter is pinned to one version of its stack.
OF_SERVING_STACKS = {"_expert_parallelism_name", "_process_and_assign_weight"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def is_module(name):
    return ROOT.joinpath(*name.split(".")).with_suffix(".py").exists()


def defined_in(tree):
    """What the module's classes declare, or their methods set on `self`; and its parameters."""
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(body=body):
                for member in body:
                    match member:
                        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                            yield name
                        case ast.Assign(targets=[ast.Name(id=name)]):
                            yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
            case ast.arg(arg=name):
                yield name


def foreign_private_names(source):
    """The line and the name of each use. With no types to go by, an attribute or a keyword is the
    module's own if it defines one of that name, and the attribute is not that of an import."""
    tree = ast.parse(source)
    own = set(defined_in(tree))
    imported = {
        (alias.asname or alias.name).split(".")[0]
        for alias in ast.walk(tree)
        if isinstance(alias, ast.alias)
    }
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=module, names=aliases):
                names = [a.name for a in aliases if not is_module(f"{module}.{a.name}")]
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in imported:
                names = [name]
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(value=name), *_],
                )
            ) if name not in own:
                names = [name]
            case _:
                names = []
        yield from ((node.lineno, name) for name in names if is_private(name))


@pytest.mark.parametrize(
    "source",
    [
        "from jmoe.routing import _x",
        "from jmoe import routing\nclass A:\n  _x = routing._x",
        "def f(layer): return layer.experts._x()",
        "def f(layer): layer._x = 1",
        "def f(layer): return getattr(layer, '_x', None)",
        "MoE(_x=1)",
        "class A(Base):\n  def f(self): return self._x",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert [name for _, name in foreign_private_names(source)] == ["_x"]


def test_a_modules_own_names_and_private_modules_are_not():
    source = """
from jmoe import _checks
class A:
    def __init__(self): self._x = _checks.flag.__name__
    def _f(self, other): return other._x, other._f, other._replace()
"""
    assert list(foreign_private_names(source)) == []


def test_no_module_uses_anothers_private_name():
    """Other projects' private names count too, except in the modules that exist to hold them."""
    paths = [*ROOT.glob("jmoe/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    uses = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path in paths
        if not path.stem.endswith("compat")
        for line, name in foreign_private_names(path.read_text(encoding="utf-8"))
        if name not in OF_SERVING_STACKS
    ]
    assert not uses, "\n".join(uses)
