"""Allocate short names as a compiler allocates registers: two identifiers share one unless they share a namespace."""

import ast
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from .sources import BuildError, get_bound_names, is_viper_function

_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


def assign_short_names(trees: dict[str, ast.Module], names: set[str], unused_names: Iterator[str]) -> dict[str, str]:
    """Return a short name from `unused_names` for each of `names`, which the modules `trees` define.

    The result holds wherever the identifier occurs. Raises BuildError for multiple inheritance.
    """
    conflicts: dict[str, set[str]] = defaultdict(set)
    for namespace in (*_list_object_namespaces(trees), *_list_variable_namespaces(trees.values())):
        for name in namespace & names:
            conflicts[name] |= namespace
    candidates: list[str] = []
    short_names: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (-len(conflicts[name] & names), name)):
        taken = {short_names.get(other) for other in conflicts[name]}
        use_counts = Counter(short_names.values())
        if not (free := [candidate for candidate in candidates if candidate not in taken]):
            free.append(next(unused_names))
            candidates += free
        short_names[name] = min(free, key=use_counts.__getitem__)  # spreads them over the interpreter's lookup cache
    return short_names


def _list_object_namespaces(trees: dict[str, ast.Module]) -> list[set[str]]:
    """Return the attributes of each class with its bases. One that is set only from outside is added to all."""
    attributes: dict[str, set[str]] = defaultdict(set)
    bases: dict[str, list[str]] = defaultdict(list)
    stored_names: set[str] = set()
    for module, tree in trees.items():
        stored_names |= {node.attr for node in _find_stores(tree)}
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                if len(node.bases) > 1:
                    raise BuildError(f"{module}, line {node.lineno}: cannot minify a class with several base classes")
                bases[node.name] += [ast.unparse(base).rpartition(".")[2] for base in node.bases]
                attributes[node.name].update(*map(get_bound_names, node.body))
                attributes[node.name] |= {
                    store.attr for store in _find_stores(node) if ast.unparse(store.value) == "self"
                }

    def get_inherited(name: str) -> set[str]:
        return attributes.get(name, set()).union(*map(get_inherited, bases.get(name, ())))

    foreign_names = stored_names.difference(*attributes.values())
    return [foreign_names, *(get_inherited(name) | foreign_names for name in attributes)]


def _find_stores(root: ast.AST) -> Iterator[ast.Attribute]:
    return (node for node in ast.walk(root) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))


def _list_variable_namespaces(trees: Collection[ast.Module]) -> list[set[str]]:
    """Return the variables of each function with all globals, and the attributes that Viper functions use.

    The globals of all modules count as one namespace, so that they can be linked. Viper's attributes are kept
    distinct because they are read at every fix, and MicroPython caches a lookup's position by the name alone.
    """
    global_names = {name for tree in trees for statement in tree.body for name in get_bound_names(statement)}
    namespaces = [global_names]
    viper_attributes: set[str] = set()
    for scope in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(scope, _FUNCTION_NODES):
            nodes = list(ast.walk(scope))
            variables = {node.id for node in nodes if isinstance(node, ast.Name)}
            variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
            variables |= {node.name for node in nodes if isinstance(node, _FUNCTION_NODES) and node is not scope}
            namespaces.append(variables | global_names)
            if is_viper_function(scope):
                viper_attributes |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        elif isinstance(scope, ast.ClassDef):  # its body reads globals too
            statements = [statement for statement in scope.body if not isinstance(statement, _FUNCTION_NODES)]
            members = {name for statement in scope.body for name in get_bound_names(statement)}
            read_names = {node.id for root in statements for node in ast.walk(root) if isinstance(node, ast.Name)}
            namespaces.append(members | read_names)
    return [*namespaces, viper_attributes]
