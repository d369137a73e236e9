"""Translates integer-only Python functions, such as a generated kernel, to C99 with the same results."""

import ast
import io
import tokenize
from collections.abc import Iterator, Mapping
from textwrap import indent

from .expressions import INTEGER_TYPE, POINTER_TYPES, ExpressionTranslator, TranslationError

_INDENT = "    "
_PARAMETER_TYPES = POINTER_TYPES | {"Pointer": POINTER_TYPES["ptr32"]}  # by annotation; the default is an integer
_WRAPPING_COMMENT = "may wrap"  # ends a line whose sums and products may overflow 32 bits


def _read_comments(source: str) -> dict[int, str]:
    """Return the text of each comment by its line number."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return {token.start[0]: token.string.lstrip("# ") for token in tokens if token.type == tokenize.COMMENT}


def _declare(c_type: str, name: str) -> str:
    return f"{c_type}{name}" if c_type.endswith("*") else f"{c_type} {name}"


class _FunctionTranslator:
    """Translates one function's statements, and carries its comments over."""

    def __init__(self, function: ast.FunctionDef, comments: Mapping[int, str], global_names: Mapping[str, str]) -> None:
        self._function = function
        self._comments = comments
        self._last_line_number = function.lineno
        wrapping_lines = {number for number, text in comments.items() if text.endswith(_WRAPPING_COMMENT)}
        self._expressions = ExpressionTranslator(global_names, wrapping_lines)

    def translate(self, c_name: str) -> tuple[str, str]:
        """Return the function's prototype and its definition."""
        types = self._expressions.variable_types
        for parameter in self._function.args.args:
            if parameter.arg != "self":
                annotation = ast.unparse(parameter.annotation).strip("'") if parameter.annotation else ""
                types[parameter.arg] = _PARAMETER_TYPES.get(annotation, INTEGER_TYPE)
        parameters = [_declare(c_type, name) for name, c_type in types.items()]
        body = list(self._translate_block(self._function.body))
        declarations = [f"{_declare(c_type, name)} = 0;" for name, c_type in list(types.items())[len(parameters) :]]
        unread = [f"(void){name};" for name in types if name not in self._expressions.read_variables]
        has_result = any(isinstance(node, ast.Return) and node.value for node in ast.walk(self._function))
        signature = f"static inline {INTEGER_TYPE if has_result else 'void'} {c_name}({', '.join(parameters)})"
        statements = indent("\n".join(declarations + unread + body), _INDENT)
        return f"{signature};", f"{signature} {{\n{statements}\n}}"

    def _translate_block(self, statements: list[ast.stmt]) -> Iterator[str]:
        for statement in statements:
            for line_number in range(self._last_line_number + 1, statement.lineno + 1):
                if line_number in self._comments:
                    yield f"// {self._comments[line_number]}"
            self._last_line_number = statement.lineno
            yield from self._translate_statement(statement)

    def _translate_braced(self, head: str, statements: list[ast.stmt]) -> Iterator[str]:
        yield f"{head} {{"
        yield from (_INDENT + line for line in self._translate_block(statements))
        yield "}"

    def _translate_statement(self, node: ast.stmt) -> Iterator[str]:
        expressions = self._expressions
        match node:
            case ast.Pass() | ast.Expr(ast.Constant(str())):  # a docstring
                pass
            case ast.Expr(ast.Call() as call):
                yield f"{expressions.translate(call)};"
            case ast.Assign(targets, value):
                yield from self._translate_assignment(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from self._translate_assignment([target], value)
            case ast.AugAssign(target, operator, value):
                yield from self._translate_assignment(
                    [target], ast.copy_location(ast.BinOp(target, operator, value), node)
                )
            case ast.If(condition, body, else_body):
                yield from self._translate_braced(f"if ({expressions.translate_condition(condition)})", body)
                if else_body:
                    yield from self._translate_braced("else", else_body)
            case ast.While(condition, body, []):
                yield from self._translate_braced(f"while ({expressions.translate_condition(condition)})", body)
            case ast.For(ast.Name() as target, ast.Call(ast.Name("range"), arguments), body, []):
                yield from self._translate_range_loop(target, arguments, body)
            case ast.Break():
                yield "break;"
            case ast.Continue():
                yield "continue;"
            case ast.Return(value):
                yield f"return {expressions.translate(value)};" if value else "return;"
            case _:
                raise TranslationError(node)

    def _translate_range_loop(self, target: ast.Name, arguments: list[ast.expr], body: list[ast.stmt]) -> Iterator[str]:
        """Translate `for target in range(*arguments)`, whose step must be a positive literal."""
        match arguments:
            case [stop]:
                start_text, step = "0", 1
            case [start, stop]:
                start_text, step = self._expressions.translate(start), 1
            case [start, stop, ast.Constant(int(step))] if step > 0:
                start_text = self._expressions.translate(start)
            case _:
                raise TranslationError(target)
        # As in Python, the limit is evaluated once, and assigning to the target does not affect the iteration.
        counter = self._expressions.add_temporary("counter")
        limit = self._expressions.add_temporary("limit")
        initialiser = f"{counter} = {start_text}, {limit} = {self._expressions.translate(stop)}"
        yield f"for ({initialiser}; {counter} < {limit}; {counter} += {step}) {{"
        yield _INDENT + self._translate_store(target, counter, INTEGER_TYPE)
        yield from (_INDENT + line for line in self._translate_block(body))
        yield "}"

    def _translate_assignment(self, targets: list[ast.expr], value: ast.expr) -> Iterator[str]:
        """Evaluate `value` once, and assign it to the targets from left to right, as Python does."""
        text = self._expressions.translate(value)
        c_type = self._expressions.infer_type(value)
        if len(targets) == 1 or isinstance(value, ast.Constant | ast.Name):
            yield from (self._translate_store(target, text, c_type) for target in targets)
        else:
            stores = " ".join(self._translate_store(target, "assigned_value", c_type) for target in targets)
            yield f"{{ {_declare(c_type, 'assigned_value')} = {text}; {stores} }}"

    def _translate_store(self, target: ast.expr, text: str, c_type: str) -> str:
        match target:
            case ast.Name(name) if self._expressions.variable_types.setdefault(name, c_type) == c_type:
                return f"{name} = {text};"
            case ast.Subscript(pointer) if c_type == INTEGER_TYPE:
                item_type = self._expressions.infer_type(pointer).removesuffix(" *")
                return f"{self._expressions.translate(target)} = ({item_type})({text});"
        raise TranslationError(target)


def translate_functions(source: str, c_names: Mapping[str, str], global_names: Mapping[str, str]) -> str:
    """Return C definitions of the functions in `source` that are keys of `c_names`, with its values as their names.

    They may use integers, Viper's pointers, `if`, `while`, `range`, each other, and the `global_names`, which map a
    name or an attribute to a C expression. Raises TranslationError for anything else.
    """
    definitions = {node.name: node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)}
    comments = _read_comments(source)
    names = {**global_names, **c_names}
    functions = [_FunctionTranslator(definitions[name], comments, names).translate(c_names[name]) for name in c_names]
    prototypes = "\n".join(prototype for prototype, _ in functions)
    return "\n\n".join([prototypes, *(definition for _, definition in functions)])
