"""Expand the calls of the firmware's `@inline` functions. A call costs a Viper function about 200 instructions."""

import ast
import copy
from collections import Counter

from .sources import BuildError, FirmwareSources, ImportTarget

_VIPER_CASTS = ("int", "ptr8", "ptr16", "ptr32")


def is_inline_function(statement: ast.stmt) -> bool:
    """Return whether `statement` defines a function with the decorator `inline`."""
    return isinstance(statement, ast.FunctionDef) and "inline" in map(ast.unparse, statement.decorator_list)


def expand_call(sources: FirmwareSources, module: str, node: ast.AST) -> ast.expr | None:
    """Return the expression that replaces `node` in `module`, or None if it is no call of an inline function.

    Constants and nested inline calls in the result are expanded too. Raises BuildError if the function is not one
    `return` of its parameters and public constants, or if the expansion would evaluate a call or an attribute twice.
    """
    if not isinstance(node, ast.Call) or not (definition := _find_definition(sources, module, node.func)):
        return None
    defining_module, function = definition
    location = f"{module}, line {node.lineno}: cannot inline {function.name}"
    parameters = [argument.arg for argument in function.args.args]
    if node.keywords or len(node.args) != len(parameters):
        raise BuildError(f"{location}: expected {len(parameters)} positional arguments")
    match function.body[bool(ast.get_docstring(function)) :]:
        case [ast.Return(ast.expr() as result)]:
            body = _Expander(sources, defining_module).expand(result)
        case _:
            raise BuildError(f"{location}: its body must be one return statement")

    use_counts = Counter(child.id for child in ast.walk(body) if isinstance(child, ast.Name))
    if free_names := use_counts.keys() - {*parameters, *_VIPER_CASTS}:
        raise BuildError(f"{location}: {min(free_names)} is neither a parameter nor a public constant")
    arguments = dict(zip(parameters, map(_Expander(sources, module).expand, node.args), strict=True))
    for name, argument in arguments.items():
        if use_counts[name] != 1 and not isinstance(argument, ast.Name | ast.Constant):
            raise BuildError(f"{location}: it reads {name} {use_counts[name]} times, so pass a variable or a constant")
    expansion: ast.expr = _ParameterReplacer(arguments).visit(body)
    return expansion


def _find_definition(sources: FirmwareSources, module: str, callee: ast.expr) -> tuple[str, ast.FunctionDef] | None:
    """Return the module and the definition of the inline function that `callee` in `module` names, if any."""
    imports = sources.get_imports(module)
    match callee:
        case ast.Name(name):
            target = imports.get(name, ImportTarget(module, name))
        case ast.Attribute(ast.Name(alias), name) if alias in imports and not imports[alias].attribute:
            target = ImportTarget(imports[alias].module, name)
        case _:
            return None
    for statement in sources.get_statements(target.module):
        if isinstance(statement, ast.FunctionDef) and statement.name == target.attribute:
            return (target.module, statement) if is_inline_function(statement) else None
    return None


class _Expander(ast.NodeTransformer):
    """Replaces the constants and the inline calls in an expression of `module`."""

    def __init__(self, sources: FirmwareSources, module: str) -> None:
        self._sources = sources
        self._module = module

    def expand(self, expression: ast.expr) -> ast.expr:
        """Return an expanded copy of `expression`."""
        expanded = self.visit(copy.deepcopy(expression))
        assert isinstance(expanded, ast.expr)
        return expanded

    def visit(self, node: ast.AST) -> ast.AST:
        if (value := self._sources.find_constant(self._module, node)) is not None:
            return ast.Constant(value)
        return expand_call(self._sources, self._module, node) or self.generic_visit(node)


class _ParameterReplacer(ast.NodeTransformer):
    """Replaces each parameter by its argument."""

    def __init__(self, arguments: dict[str, ast.expr]) -> None:
        self._arguments = arguments

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._arguments.get(node.id, node)
