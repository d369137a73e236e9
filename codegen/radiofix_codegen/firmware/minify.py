"""Shorten the identifiers in a node's firmware. MicroPython interns every name that it loads: each costs heap, and a
linear search of all earlier names at every start. Every name that a traceback can show is kept.

An identifier is renamed in all modules at once, so no type inference is needed. That is safe only for a name that no
object outside the firmware has. Single words (`read`, `send`, `step`) often fail that condition, so only names with an
underscore are renamed, less those that the firmware reads from a built-in module or that a user's program can name.
"""

import ast
import io
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import chain, islice, product
from string import ascii_letters, ascii_uppercase, digits

from .name_allocation import assign_short_names
from .source_editor import SourceEditor
from .sources import get_bound_names, is_viper_function

# Upper-case names are left to MicroPython's `const`, and double underscores to the language.
_RENAMEABLE_NAME = re.compile(r"(?=\w*_)_?[a-z]\w*")
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
# Some of the static strings of the .mpy format. A module refers to them by number, so they cost no heap and no search.
STATIC_NAMES = tuple(
    "bytecode callable chr classmethod dir eval exec globals isalpha isdigit islower isspace issubclass isupper locals "
    "lower lstrip map ord popitem pow readline repr reverse rfind rindex rsplit rstrip sep setdefault staticmethod "
    "throw upper zip ArithmeticError AssertionError EOFError Ellipsis GeneratorExit IndentationError IndexError "
    "KeyError LookupError NameError NoneType NotImplementedError OverflowError StopIteration SyntaxError "
    "ZeroDivisionError abs all any builtins copy count endswith extend format hash id insert keys main remove replace "
    "sort sorted startswith strip super".split()
)


def minify_modules(
    texts: dict[str, str], public_modules: Collection[str], reserved_names: Collection[str]
) -> dict[str, str]:
    """Return `texts`, by module, with short names for parameters, attributes, variables and Viper functions.

    Every line keeps its number. `reserved_names` are never renamed, nor are the parameters of the functions in
    `public_modules`, since users may pass them by keyword. Raises BuildError for multiple inheritance.
    """
    return dict(_minify_cached(tuple(texts.items()), frozenset(public_modules), frozenset(reserved_names)))


@cache  # every node with the same role and radio has the same modules
def _minify_cached(
    module_texts: tuple[tuple[str, str], ...], public_modules: frozenset[str], reserved_names: frozenset[str]
) -> dict[str, str]:
    texts = dict(module_texts)
    trees = {module: ast.parse(text) for module, text in texts.items()}
    keywords = {node.arg for node in _walk_all(trees.values()) if isinstance(node, ast.keyword) and node.arg}
    public_trees = [tree for module, tree in trees.items() if module in public_modules]
    public_parameters = {node.arg for node in _walk_all(public_trees) if isinstance(node, ast.arg)}
    functions = [node for node in _walk_all(trees.values()) if isinstance(node, _FUNCTION_NODES)]
    function_names = {node.name for node in functions if not is_viper_function(node)}  # Viper adds no traceback frame
    external_names = _find_external_names(trees.values())
    fixed_names = {*reserved_names, *keywords, *public_parameters, *function_names, *external_names}
    long_names = set(filter(_RENAMEABLE_NAME.fullmatch, _find_defined_names(trees.values()) - fixed_names))
    # The parameters of all functions reuse one list of names.
    used_names = {token.string for text in texts.values() for token in _tokenize_names(text)}
    parameter_count = max(len(node.args) for node in _walk_all(trees.values()) if isinstance(node, ast.arguments))
    unused_names = _generate_unused_names(used_names)
    parameter_names = list(islice(unused_names, parameter_count))
    short_names = assign_short_names(trees, long_names, unused_names)

    minified = {}
    for module, text in texts.items():
        if module not in public_modules:
            text = _rename_parameters(text, trees[module], {"self", *keywords}, parameter_names)
        minified[module] = _rename_identifiers(text, short_names)
    return minified


def _walk_all(trees: Iterable[ast.Module]) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def _tokenize_names(text: str) -> Iterator[tokenize.TokenInfo]:
    return (token for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.type == tokenize.NAME)


def _generate_unused_names(used_names: set[str]) -> Iterator[str]:
    """Yield the identifiers that are not in `used_names`: static strings, and then those of two characters."""
    pairs = map("".join, product(ascii_uppercase, ascii_letters + digits))  # no keyword starts with a capital
    return (name for name in chain(STATIC_NAMES, pairs) if name not in used_names)


def _find_defined_names(trees: Iterable[ast.Module]) -> set[str]:
    """Return the names of the attributes, globals and functions that `trees` define. Locals are not interned."""
    names: set[str] = set()
    for node in _walk_all(trees):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()):
                names.add(name)
            case ast.Module(body=statements) | ast.ClassDef(body=statements):
                names.update(*map(get_bound_names, statements))
    return names


def _find_external_names(trees: Collection[ast.Module]) -> set[str]:
    """Return the names that are resolved outside the text: modules, members of built-in modules, and strings.

    A string may be an argument of `getattr` or `load`. An equal identifier shares its memory in any case.
    """
    built_in_modules = {alias.name for node in _walk_all(trees) if isinstance(node, ast.Import) for alias in node.names}
    names: set[str] = set()
    for node in _walk_all(trees):
        match node:
            case ast.Constant(str(name)) | ast.ImportFrom(module=str(name), level=1):
                names.add(name)
            case ast.ImportFrom(names=aliases):  # `from . import module`, or members of a built-in module
                names |= {alias.name for alias in aliases}
            case ast.Attribute(ast.Name(module), name) if module in built_in_modules:
                names.add(name)
    return names


def _rename_parameters(text: str, tree: ast.Module, reserved_names: set[str], new_names: list[str]) -> str:
    """Return `text` with the parameters of its functions and methods renamed to `new_names`, by position."""
    editor = SourceEditor(text)
    methods = [member for node in tree.body if isinstance(node, ast.ClassDef) for member in node.body]
    for function in (*tree.body, *methods):
        if not isinstance(function, ast.FunctionDef):
            continue
        parameters = [argument.arg for argument in function.args.args if argument.arg not in reserved_names]
        short_names = dict(zip(parameters, new_names, strict=False))
        for root in (*function.args.args, *function.body):
            for node in ast.walk(root):
                match node:
                    case ast.Name(name) | ast.arg(name) if name in short_names:
                        editor.replace_prefix(node, len(name), short_names[name])
    return editor.render()


def _rename_identifiers(text: str, short_names: dict[str, str]) -> str:
    lines = io.StringIO(text).readlines()
    for token in reversed(list(_tokenize_names(text))):  # from the end, so that earlier columns stay valid
        if token.string in short_names:
            row, start = token.start
            line = lines[row - 1]
            lines[row - 1] = line[:start] + short_names[token.string] + line[start + len(token.string) :]
    return "".join(lines)
