"""Link the modules that a node always loads into one.

Each module costs a node a search of the archive, a dictionary, and a lookup of every name that it shares with another.
The input is what `flatten` writes: relative imports at module level, and `name = load("module")` in functions.
"""

import ast
import builtins
from collections.abc import Iterable, Sequence
from functools import cache

from .boot_interface import LAUNCHER_MODULE, LINKED_MODULE_NAME, get_flat_name
from .sources import BuildError, ImportTarget, get_bound_names

_COMPREHENSION_NODES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPE_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, *_COMPREHENSION_NODES)
type GlobalNames = dict[str, dict[str, str]]  # by module: each definition's name in the linked module


def link_modules(texts: dict[str, str], linked_names: Sequence[str]) -> dict[str, str]:
    """Return `texts`, by flat name, with the modules `linked_names` replaced by the one module LINKED_MODULE_NAME.

    Each of `linked_names` must follow those that it imports at module level. Line numbers are not kept.
    Raises BuildError if a linked module uses another one as an object, or assigns to its attribute.
    """
    return dict(_link_cached(tuple(texts.items()), tuple(linked_names)))


@cache  # every node with the same role and radio has the same modules
def _link_cached(module_texts: tuple[tuple[str, str], ...], linked_names: tuple[str, ...]) -> dict[str, str]:
    trees = {module: ast.parse(text) for module, text in module_texts}
    global_names = _assign_global_names({module: trees[module] for module in linked_names})
    imports: dict[str, None] = {}  # an ordered set
    definitions = []
    for module in linked_names:
        tree = trees.pop(module)
        aliases = _remove_linked_imports(tree, global_names)
        aliases |= {name: ImportTarget(module, name) for name in global_names[module]}
        _ReferenceResolver(module, aliases, global_names).visit(tree)
        for statement in tree.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                imports |= dict.fromkeys(_split_import(statement))
            else:
                definitions.append(ast.unparse(statement))
    texts = {module: _redirect_imports(module, tree, global_names) for module, tree in trees.items()}
    return texts | {LINKED_MODULE_NAME: "\n".join([*imports, *definitions, ""])}


def _split_import(statement: ast.Import | ast.ImportFrom) -> list[str]:
    """Return one import statement for each name that `statement` binds, so that duplicates can be dropped."""
    prefix = (
        "import"
        if isinstance(statement, ast.Import)
        else f"from {'.' * statement.level}{statement.module or ''} import"
    )
    return [f"{prefix} {alias.name} as {alias.asname or alias.name}" for alias in statement.names]


def _match_deferred_import(node: ast.AST) -> tuple[str, ImportTarget] | None:
    """Return the variable and the target if `node` is `variable = load("module")`, with or without an attribute."""
    match node:
        case ast.Assign([ast.Name(variable)], ast.Call(ast.Name("load"), [ast.Constant(str(module))])):
            return variable, ImportTarget(module)
        case ast.Assign(
            [ast.Name(variable)], ast.Attribute(ast.Call(ast.Name("load"), [ast.Constant(str(module))]), name)
        ):
            return variable, ImportTarget(module, name)
    return None


def _get_import_target(statement: ast.ImportFrom, alias: ast.alias) -> ImportTarget:
    return ImportTarget(statement.module, alias.name) if statement.module else ImportTarget(alias.name)


def _find_local_names(scope: ast.AST) -> set[str]:
    """Return the names that a function, a class body or a comprehension binds, other than by a deferred import."""
    names: set[str] = set()
    declared_globals: set[str] = set()
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, bound_name):
                names.add(bound_name or name)
            case ast.Global(declared_names):
                declared_globals.update(declared_names)
        if not isinstance(node, _SCOPE_NODES) and not _match_deferred_import(node):
            pending += ast.iter_child_nodes(node)
    return names - declared_globals


def _assign_global_names(trees: dict[str, ast.Module]) -> GlobalNames:
    """Return the names of the definitions in `trees`. One is changed only if it would collide, or be shadowed."""
    used_names = set(vars(builtins))
    for tree in trees.values():
        for node in ast.walk(tree):
            if isinstance(node, _SCOPE_NODES) and not isinstance(node, ast.ClassDef):
                used_names |= _find_local_names(node)
            elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                used_names |= {alias.asname or alias.name for alias in node.names}
    global_names: GlobalNames = {module: {} for module in trees}
    for module, tree in trees.items():
        for name in dict.fromkeys(name for statement in tree.body for name in get_bound_names(statement)):
            new_name = name
            while new_name in used_names:
                new_name += "_"
            used_names.add(new_name)
            global_names[module][name] = new_name
    return global_names


def _remove_linked_imports(tree: ast.Module, linked_names: Iterable[str]) -> dict[str, ImportTarget]:
    """Remove the imports of `linked_names` from `tree`, in functions too, and return what they bound."""
    linked = set(linked_names)
    aliases = {}

    class Remover(ast.NodeTransformer):
        def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
            for alias in node.names[:] if node.level else ():
                if (target := _get_import_target(node, alias)).module in linked:
                    aliases[alias.asname or alias.name] = target
                    node.names.remove(alias)
            return node if node.names else None

        def visit_Assign(self, node: ast.Assign) -> ast.AST:
            if (binding := _match_deferred_import(node)) and binding[1].module in linked:
                aliases[binding[0]] = binding[1]
                return ast.Pass()
            return node

    Remover().visit(tree)
    return aliases


class _ReferenceResolver(ast.NodeTransformer):
    """Replaces each of a linked module's `aliases` by the name of its target, except where a local shadows it."""

    def __init__(self, module: str, aliases: dict[str, ImportTarget], global_names: GlobalNames) -> None:
        self._module = module
        self._aliases = aliases
        self._global_names = global_names
        self._scopes: list[tuple[ast.AST, set[str]]] = []

    def _find_target(self, name: str) -> ImportTarget | None:
        for depth, (scope, local_names) in enumerate(reversed(self._scopes)):
            if name in local_names and not (depth and isinstance(scope, ast.ClassDef)):  # methods skip their class
                return None
        return self._aliases.get(name)

    def _resolve_name(self, name: str, line_number: int) -> str:
        if not (target := self._find_target(name)):
            return name
        if not target.attribute:
            raise BuildError(f"{self._module}, line {line_number}: {name} is linked, so only its members can be read")
        return self._global_names[target.module][target.attribute]

    def visit(self, node: ast.AST) -> ast.AST:
        """Return `node` with its references resolved."""
        match node:
            case ast.Attribute(ast.Name(alias), name, ast.Load()):
                if (target := self._find_target(alias)) and not target.attribute:
                    return ast.Name(self._global_names[target.module][name])
            case ast.Name():
                node.id = self._resolve_name(node.id, node.lineno)
            case ast.Global():
                node.names = [self._resolve_name(name, node.lineno) for name in node.names]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if not self._scopes:
                node.name = self._resolve_name(node.name, node.lineno)
        if not isinstance(node, _SCOPE_NODES):
            return self.generic_visit(node)
        self._scopes.append((node, _find_local_names(node)))
        self.generic_visit(node)
        self._scopes.pop()
        return node


def _redirect_imports(module: str, tree: ast.Module, global_names: GlobalNames) -> str:
    """Return the text of a module that stays separate, with its imports of linked modules redirected."""
    module_aliases = {}  # the linked module that each name stands for
    needs_launcher = False
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            for alias in node.names:
                if (target := _get_import_target(node, alias)).module in global_names:
                    needs_launcher = True
                    alias.asname = alias.asname or alias.name
                    alias.name = (
                        global_names[target.module][target.attribute] if target.attribute else LINKED_MODULE_NAME
                    )
                    if not target.attribute:
                        module_aliases[alias.asname] = target.module
            node.module = LINKED_MODULE_NAME if node.module in global_names else node.module
        elif isinstance(node, ast.Assign) and (binding := _match_deferred_import(node)):
            variable, target = binding
            if target.module in global_names:
                needs_launcher = True
                member = f".{global_names[target.module][target.attribute]}" if target.attribute else ""
                node.value = ast.parse(f"load({LINKED_MODULE_NAME!r}){member}", mode="eval").body
                if not target.attribute:
                    module_aliases[variable] = target.module
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(variable), name) if variable in module_aliases:
                node.attr = global_names[module_aliases[variable]].get(name, name)
    # The linked module is too large for the flashed loader, until the launcher has extended that.
    launcher = get_flat_name(LAUNCHER_MODULE)
    return f"from . import {launcher}\n" * (needs_launcher and module != launcher) + ast.unparse(tree) + "\n"
