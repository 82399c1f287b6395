"""Writes reference/api.md from the public docstrings: `python docs/make_api.py`.

Signatures are read from the source, so the page is the same on every version of Python and JAX.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parent / "reference" / "api.md"
HEADER = """# Python API

Generated from the docstrings by `python docs/make_api.py`; edit those, not this page. Module paths
that are not listed here are private. In shapes, T counts tokens, H is the hidden size, E counts
experts, I is an expert's width and k is `top_k`. K and N are a matrix's inputs and outputs.

| In a signature | Means |
|---|---|
| `LayerFormat` | A [format](formats.md), or a mapping from `gate`, `up` and `down` to formats |
| `BackendChoice` | A [backend](backends.md#selection), a list of which one must run, or None |
| `AxisMapping` | A mapping from [roles](sharding.md#axes) to a mesh's axes |
| `Weights` | `QuantizedWeights`, or a float array |
"""
#: The public modules, with their public names where `__all__` does not give them.
MODULES = {
    "jmoe": (),
    "jmoe.linen": (),
    "jmoe.export": (),
    "jmoe.models": (),
    "jmoe.backends": (),
    "jmoe.backends.tuning": ("choose",),
    "jmoe.serving.maxtext": ("install",),
    "jmoe.serving.sglang": ("install",),
    "jmoe.serving.tpu_inference": ("install", "register"),
}
#: Members that jmoe's other modules use, and users should not.
INTERNAL = {
    f"jmoe.RoutedExperts.{member}"
    for member in ("arrays", "fixed_selection", "is_float", "projections")
}
WIDTH = 96

Definition = ast.FunctionDef | ast.ClassDef


@dataclasses.dataclass(frozen=True)
class Entry:
    """A public function, class, method or property, under the name by which users reach it."""

    name: str
    definition: Definition
    parameters: list[str] | None  # None for what users do not call, such as a property.
    is_member: bool = False

    @property
    def docstring(self) -> str:
        return ast.get_docstring(self.definition) or ""


def definition_of(value: object) -> Definition:
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    assert isinstance(node, Definition), value
    return node


def parameter(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    text = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"{text} = {ast.unparse(default)}" if default else text


def field_default(value: ast.expr | None) -> ast.expr | None:
    """The default of a dataclass field, which may be inside a call of `dataclasses.field`."""
    if not (isinstance(value, ast.Call) and ast.unparse(value.func).endswith("field")):
        return value
    keywords = {keyword.arg: keyword.value for keyword in value.keywords}
    if factory := keywords.get("default_factory"):
        return ast.Call(factory, [], [])
    return keywords.get("default")


def function_parameters(function: ast.FunctionDef) -> list[str]:
    arguments = function.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = [parameter(a.arg, a.annotation, d) for a, d in zip(positional, defaults, strict=True)]
    if arguments.vararg:
        found.append(parameter(f"*{arguments.vararg.arg}", arguments.vararg.annotation, None))
    elif arguments.kwonlyargs:
        found.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found.append(parameter(argument.arg, argument.annotation, default))
    if arguments.kwarg:
        found.append(parameter(f"**{arguments.kwarg.arg}", arguments.kwarg.annotation, None))
    return [text for text in found if text not in ("self", "cls") and not text.startswith("_")]


def constructor_parameters(definition: ast.ClassDef, kind: type) -> list[str] | None:
    """Those of the class's own `__init__`, or its fields if it is a dataclass."""
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return function_parameters(node)
    if not dataclasses.is_dataclass(kind):
        return None
    fields = {field.name: field for field in dataclasses.fields(kind) if field.name[0] != "_"}
    found: list[str] = []
    for node in definition.body:
        if isinstance(node, ast.AnnAssign) and (field := fields.get(ast.unparse(node.target))):
            if field.kw_only and "*" not in found:
                found.append("*")
            found.append(parameter(field.name, node.annotation, field_default(node.value)))
    return found


def class_entries(name: str, kind: type) -> Iterator[Entry]:
    """The class, and then the public methods and properties that it has from jmoe."""
    own, *inherited = (definition_of(b) for b in kind.__mro__ if b.__module__.startswith("jmoe"))
    assert isinstance(own, ast.ClassDef)
    yield Entry(name, own, constructor_parameters(own, kind))
    members: dict[str, ast.FunctionDef] = {}
    for definition in (own, *inherited):
        for node in definition.body:
            if isinstance(node, ast.FunctionDef) and not is_overload(node):
                members.setdefault(node.name, node)
    for member, node in members.items():
        if member == "__call__" or not member.startswith(("_", "tree_")):
            is_property = any("property" in ast.unparse(d) for d in node.decorator_list)
            parameters = None if is_property else function_parameters(node)
            yield Entry(f"{name}.{member}", node, parameters, is_member=True)


def is_overload(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(d).endswith("overload") for d in function.decorator_list)


def entries(module_name: str) -> Iterator[Entry]:
    """Every public function and class of the module, with the members of each class."""
    module = importlib.import_module(module_name)
    for name in MODULES[module_name] or module.__all__:
        value, name = getattr(module, name), f"{module_name}.{name}"
        if inspect.isclass(value):
            yield from (e for e in class_entries(name, value) if e.name not in INTERNAL)
        elif callable(value):
            function = definition_of(inspect.unwrap(value))
            assert isinstance(function, ast.FunctionDef)
            yield Entry(name, function, function_parameters(function))


def signature(entry: Entry) -> str:
    returns = getattr(entry.definition, "returns", None)
    result = ast.unparse(returns).strip("'") if returns else ""
    name = entry.name.rpartition(".")[2]
    if entry.parameters is None:
        return f"{name}: {result}" if result else ""
    arrow = f" -> {result}" if result else ""
    line = f"{name}({', '.join(entry.parameters)}){arrow}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {text}," for text in entry.parameters), f"){arrow}"])


def markdown(docstring: str) -> str:
    """Turns each section such as `Args:` into a list. Indented examples are Markdown already."""

    def as_list(section: re.Match[str]) -> str:
        items = re.sub(r"(?m)^    (\*{0,2}\w+): ", r"- `\1`: ", section[2])
        return f"{section[1]}\n\n" + re.sub(r"(?m)^ +", "  ", items)

    return re.sub(r"(?m)^(\S.*:)\n(    \w+: .*(?:\n    .*)*)", as_list, docstring)


def page() -> str:
    """The text of reference/api.md."""
    parts = [HEADER.strip()]
    for module in MODULES:
        found = list(entries(module))
        names = [entry.name for entry in found if not entry.is_member]
        links = [f"[`{n.rpartition('.')[2]}`](#{n.replace('.', '').lower()})" for n in names]
        parts += [f"## Module `{module}`", ",\n".join(links)]
        for entry in found:
            parts.append(f"{'####' if entry.is_member else '###'} `{entry.name}`")
            if text := signature(entry):
                parts.append(f"```text\n{text}\n```")
            parts.append(markdown(entry.docstring))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
