"""Parse the firmware's source tree, and resolve its imports and constants without running it."""

import ast
import hashlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import radiofix_node

PACKAGE = radiofix_node.__name__
ROOT_MODULE = "__init__"

# The modules of MicroPython's ESP32 port that the firmware may import.
_BUILT_IN_MODULES = frozenset(
    "array asyncio binascii bluetooth builtins cryptolib errno esp32 espnow gc hashlib io json machine math "
    "micropython network os random select struct sys time vfs".split()
)
_BUILD_ID_LENGTH = 8  # hexadecimal digits; a node sends them in every status
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
}


class BuildError(Exception):
    """The firmware's source cannot be built. The message names the module and the cause."""


@dataclass(frozen=True)
class ImportTarget:
    """What an import binds: a firmware module, or with `attribute` one of its top-level names."""

    module: str
    attribute: str | None = None


def is_type_checking_statement(statement: ast.stmt) -> bool:
    """Return whether `statement` is the `TYPE_CHECKING` assignment or a block that only a type checker reads."""
    match statement:
        case ast.If(test=ast.Name("TYPE_CHECKING")) | ast.Assign(targets=[ast.Name("TYPE_CHECKING")]):
            return True
    return False


def is_viper_function(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Return whether MicroPython's Viper emitter compiles `function` to machine code."""
    return "micropython.viper" in map(ast.unparse, function.decorator_list)


def get_bound_names(statement: ast.stmt) -> list[str]:
    """Return the names that a top-level definition or assignment binds."""
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return [
                node.id for node in ast.walk(target) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ]
    return []


class FirmwareSources:
    """The modules under `directory`, by their dotted names within the package, such as `network.backlog`."""

    def __init__(self, directory: Path) -> None:
        self.texts = {
            ".".join(path.relative_to(directory).with_suffix("").parts): path.read_text(encoding="utf-8")
            for path in sorted(directory.rglob("*.py"))
            if path.stem != ROOT_MODULE or path.parent == directory  # a subpackage's holds only a docstring
        }
        self._trees: dict[str, ast.Module] = {}
        self._imports: dict[str, dict[str, ImportTarget]] = {}
        self._constants: dict[str, dict[str, int | str]] = {}

    @cached_property
    def build_id(self) -> str:
        """A hash of all sources. Two nodes run the same firmware if their build ids are equal."""
        return hashlib.sha256("".join(self.texts.values()).encode()).hexdigest()[:_BUILD_ID_LENGTH]

    def get_statements(self, module: str) -> list[ast.stmt]:
        """Return the top-level statements of `module`."""
        if module not in self._trees:
            self._trees[module] = ast.parse(self.texts[module], module)
        return self._trees[module].body

    def defines_name(self, module: str, name: str) -> bool:
        """Return whether `module` has a top-level definition or assignment of `name`."""
        return any(name in get_bound_names(statement) for statement in self.get_statements(module))

    def walk_runtime_nodes(self, module: str) -> Iterator[ast.AST]:
        """Yield every node of `module`, except those that only a type checker reads."""
        for statement in self.get_statements(module):
            if not is_type_checking_statement(statement):
                yield from ast.walk(statement)

    def resolve_import(self, module: str, statement: ast.Import | ast.ImportFrom) -> dict[str, ImportTarget]:
        """Return the firmware's modules and attributes that `statement` in `module` binds, by their local names.

        The result is empty for an import of built-in modules. Raises BuildError if the import cannot be resolved.
        """
        error = BuildError(f"{module}, line {statement.lineno}: cannot resolve `{ast.unparse(statement)}`")
        if isinstance(statement, ast.Import):
            if not {alias.name for alias in statement.names} <= _BUILT_IN_MODULES:
                raise error
            return {}
        if not statement.level:
            if statement.module not in _BUILT_IN_MODULES:
                raise error
            return {}
        package = f"{PACKAGE}.{module}".rpartition(".")[0]
        base = resolve_name("." * statement.level + (statement.module or ""), package).split(".")[1:]
        parent = ".".join(base)
        targets = {}
        for alias in statement.names:
            if (submodule := ".".join([*base, alias.name])) in self.texts:
                target = ImportTarget(submodule)
            elif parent in self.texts and self.defines_name(parent, alias.name):
                target = ImportTarget(parent, alias.name)
            else:
                raise error
            targets[alias.asname or alias.name] = target
        return targets

    def get_imports(self, module: str) -> dict[str, ImportTarget]:
        """Return all that `module` imports from the firmware at run time, in functions too, by local name."""
        if module not in self._imports:
            targets: dict[str, ImportTarget] = {}
            for node in self.walk_runtime_nodes(module):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    targets |= self.resolve_import(module, node)
            self._imports[module] = targets
        return self._imports[module]

    def get_constants(self, module: str) -> dict[str, int | str]:
        """Return the values of the public, upper-case integers and strings that `module` defines."""
        if module not in self._constants:
            constants = self._constants[module] = {}
            for statement in self.get_statements(module):
                names = get_bound_names(statement)
                is_public = all(name.isupper() and not name.startswith("_") for name in names)
                if isinstance(statement, ast.Assign) and is_public:
                    elements = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
                    values = [value for element in elements if (value := self._evaluate(module, element)) is not None]
                    if len(names) == len(values) == len(elements):
                        constants |= zip(names, values, strict=True)
        return self._constants[module]

    def find_constant(self, module: str, expression: ast.AST) -> int | str | None:
        """Return the value of the constant that `expression` in `module` names, or None if it names none."""
        match expression:
            case ast.Name(name, ast.Load()) if name.isupper():
                target = self.get_imports(module).get(name, ImportTarget(module, name))
                return self.get_constants(target.module).get(target.attribute or "")
            case ast.Attribute(ast.Name(alias), name) if name.isupper() and alias in self.get_imports(module):
                target = self.get_imports(module)[alias]
                return None if target.attribute else self.get_constants(target.module).get(name)
        return None

    def _evaluate(self, module: str, expression: ast.expr) -> int | str | None:
        """Return the value of a constant integer or string expression, or None for any other expression."""
        value: object = None
        match expression:
            case ast.Constant(literal):
                value = literal
            case ast.Call(ast.Name("const"), [argument]):
                value = self._evaluate(module, argument)
            case ast.UnaryOp(ast.USub(), operand) if isinstance(number := self._evaluate(module, operand), int):
                value = -number
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                operands = self._evaluate(module, left), self._evaluate(module, right)
                value = None if None in operands else _OPERATORS[type(operation)](*operands)
            case _:
                value = self.find_constant(module, expression)
        return value if isinstance(value, int | str) and not isinstance(value, bool) else None
