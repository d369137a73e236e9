"""Rewrite a firmware module for a node: one flat package, folded constants, inlined calls, no code for type checkers.

Each level of package and each global name costs a node heap, and each loaded module costs it time at every start.
MicroPython folds constants only within a module, and Viper needs those of other modules folded too.
"""

import ast
from collections import defaultdict
from dataclasses import dataclass

from .boot_interface import LOADER_EXPORTS, LOADER_MODULE, get_flat_name
from .inlining import expand_call, is_inline_function
from .source_editor import SourceEditor
from .sources import (
    ROOT_MODULE,
    BuildError,
    FirmwareSources,
    ImportTarget,
    get_bound_names,
    is_type_checking_statement,
    is_viper_function,
)

_VIPER_STUB_MODULE = "viper"  # defines for CPython what MicroPython's compiler knows by name
_VIPER_TYPES = ("int", "bool")  # Viper rejects any other annotation
# MicroPython searches flash for a file that overrides these built-in modules, unless the name has the prefix `u`.
# The loader imports them at every start, before its `load` can remove flash from `sys.path`.
_EXTENSIBLE_MODULES = ("io", "json")


@dataclass(frozen=True)
class FlatModule:
    """A rewritten module, and the source modules that it still imports at module level and in functions."""

    text: str
    eager_imports: frozenset[str]
    deferred_imports: frozenset[str]


def flatten_module(sources: FirmwareSources, module: str, for_micropython: bool) -> FlatModule:
    """Return `module` as a node runs it. Raises BuildError for an import or a name that cannot be resolved."""
    editor = SourceEditor(sources.texts[module])
    statements = sources.get_statements(module)
    # The loader keeps its constants, which an older archive may import.
    folded_constants = set() if module == LOADER_MODULE else sources.get_constants(module).keys()
    for statement in statements:
        names = get_bound_names(statement)
        if is_inline_function(statement):
            raise BuildError(f"{module} defines the inline function {names[0]}, so no node may load that module")
        if is_type_checking_statement(statement) or (names and set(names) <= folded_constants):
            editor.replace_node(statement, "")
    _check_module_members(sources, module)
    used_names = _fold_constants(sources, module, editor)

    eager_imports: set[str] = set()
    deferred_imports: set[str] = set()
    top_level_imports = []
    for node in sources.walk_runtime_nodes(module):
        if isinstance(node, ast.FunctionDef) and for_micropython:
            _strip_viper_annotations(node, editor)
        if isinstance(node, ast.Import) and for_micropython and module == LOADER_MODULE:
            editor.replace_node(node, "; ".join(map(_format_built_in_import, node.names)))
        if isinstance(node, ast.ImportFrom) and node.level:
            targets = {
                name: target
                for name, target in sources.resolve_import(module, node).items()
                if name in used_names and not (for_micropython and target.module == _VIPER_STUB_MODULE)
            }
            if node in statements:
                top_level_imports.append((node, targets))
                eager_imports |= {target.module for target in targets.values()}
            else:
                editor.replace_node(node, "; ".join(map(_format_deferred_import, targets.items())) or "pass")
                deferred_imports |= {target.module for target in targets.values()}

    for node, targets in top_level_imports:
        editor.replace_node(node, _format_imports(module, targets))
    text = editor.render()
    if deferred_imports and get_flat_name(module) != ROOT_MODULE:
        text += "from . import load\n"  # last, so that no line moves
    return FlatModule(text, frozenset(eager_imports), frozenset(deferred_imports))


def _check_module_members(sources: FirmwareSources, module: str) -> None:
    """Raise BuildError if `module` uses a member that an imported firmware module does not define."""
    imports = sources.get_imports(module)
    for node in sources.walk_runtime_nodes(module):
        match node:
            case ast.Attribute(ast.Name(alias), name) if alias in imports and not imports[alias].attribute:
                if not sources.defines_name(imports[alias].module, name):
                    raise BuildError(f"{module}, line {node.lineno}: cannot resolve `{alias}.{name}`")


def _fold_constants(sources: FirmwareSources, module: str, editor: SourceEditor) -> set[str]:
    """Replace each constant by its value and expand each inline call. Returns the names that `module` still reads."""
    folded_nodes: set[ast.AST] = set()
    used_names = set()
    for node in sources.walk_runtime_nodes(module):  # a parent comes before its children
        if node in folded_nodes or not isinstance(node, ast.expr):
            continue
        if (value := sources.find_constant(module, node)) is not None:
            editor.replace_expression(node, repr(value))
            folded_nodes.update(ast.walk(node))
        elif expansion := expand_call(sources, module, node):
            editor.replace_expression(node, ast.unparse(expansion))
            folded_nodes.update(ast.walk(node))
            used_names |= {child.id for child in ast.walk(expansion) if isinstance(child, ast.Name)}
        elif isinstance(node, ast.Name):
            used_names.add(node.id)
    return used_names


def _strip_viper_annotations(function: ast.FunctionDef, editor: SourceEditor) -> None:
    """Replace each annotation of a Viper function that is not a machine type by `object`."""
    if not is_viper_function(function):
        return
    for annotation in (*(argument.annotation for argument in function.args.args), function.returns):
        if annotation and ast.unparse(annotation) not in _VIPER_TYPES:
            editor.replace_node(annotation, "object")


def _format_built_in_import(alias: ast.alias) -> str:
    """Return the statement that imports the built-in module `alias` without searching `sys.path`."""
    prefix = "u" if alias.name in _EXTENSIBLE_MODULES else ""
    return f"import {prefix}{alias.name} as {alias.asname or alias.name}"


def _format_imports(module: str, targets: dict[str, ImportTarget]) -> str:
    """Return the statements that bind `targets` at module level: one for each source, since each interns its path."""
    aliases_by_source = defaultdict(list)
    for name, target in targets.items():
        flat_name = get_flat_name(target.module)
        if target.module != LOADER_MODULE:
            source = flat_name if target.attribute else ""
        elif module == ROOT_MODULE:
            continue
        elif target.attribute in LOADER_EXPORTS:
            source = ""
        else:
            raise BuildError(f"{module} imports {name} from the loader, which exports only {sorted(LOADER_EXPORTS)}")
        aliases_by_source[source].append(f"{target.attribute or flat_name} as {name}")
    return "; ".join(f"from .{source} import {', '.join(aliases)}" for source, aliases in aliases_by_source.items())


def _format_deferred_import(binding: tuple[str, ImportTarget]) -> str:
    """Return the statement that binds a name inside a function.

    The loader's `load` skips the search of flash for built-in modules, and allocates less than `import` does.
    """
    name, target = binding
    return f"{name} = load({get_flat_name(target.module)!r})" + (f".{target.attribute}" if target.attribute else "")
