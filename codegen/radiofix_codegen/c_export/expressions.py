"""Translates the expressions of an integer-only Python function to C.

Every integer is an `intptr_t`, a machine word as in Viper, so a variable can hold an address on any processor. The
`radiofix_` types and helpers are defined in templates/c/prelude.h.j2.
"""

import ast
from collections.abc import Mapping

INTEGER_TYPE = "intptr_t"
POINTER_TYPES = {"ptr8": "uint8_t *", "ptr16": "radiofix_uint16_t *", "ptr32": "radiofix_int32_t *"}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.USub: "-",
    ast.Invert: "~",
    ast.Not: "!",
    ast.And: "&&",
    ast.Or: "||",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
# C's division truncates, and its left shift is undefined for a negative value.
_HELPER_BY_OPERATOR: dict[type[ast.AST], str] = {
    ast.FloorDiv: "radiofix_floor_divide",
    ast.Mod: "radiofix_modulo",
    ast.LShift: "radiofix_shift_left",
}
# C defines overflow only for unsigned integers.
_WRAPPING_HELPER_BY_OPERATOR: dict[type[ast.AST], str] = {
    ast.Add: "radiofix_wrapping_add",
    ast.Mult: "radiofix_wrapping_multiply",
}
_HELPER_BY_BUILTIN = {"min": "radiofix_min", "max": "radiofix_max", "abs": "radiofix_abs"}


class TranslationError(Exception):
    """The source uses a construct outside the integer subset. That is a fault in radiofix, not in a model."""

    def __init__(self, node: ast.AST) -> None:
        super().__init__(f"cannot translate to C: {ast.unparse(node).splitlines()[0]}")


class ExpressionTranslator:
    """Translates the expressions of one function.

    `global_names` maps each constant, attribute and function that the source may use, such as `self.data`, to its C
    expression. On `wrapping_lines`, sums and products may overflow. `variable_types` holds the C type of each
    parameter and local variable, and `read_variables` collects those that an expression has read.
    """

    def __init__(self, global_names: Mapping[str, str], wrapping_lines: set[int]) -> None:
        self._global_names = global_names
        self._wrapping_lines = wrapping_lines
        self.variable_types: dict[str, str] = {}
        self.read_variables: set[str] = set()

    def infer_type(self, node: ast.expr) -> str:
        """Return the C type of an expression."""
        match node:
            case ast.Call(ast.Name(cast)) if cast in POINTER_TYPES:
                return POINTER_TYPES[cast]
            case ast.Name(name):
                return self.variable_types.get(name, INTEGER_TYPE)
        return INTEGER_TYPE

    def translate_condition(self, node: ast.expr) -> str:
        """Return C for an expression of which only the truth value is used."""
        if not isinstance(node, ast.BoolOp):
            return self.translate(node)
        operands = [
            f"({self.translate_condition(value)})" if isinstance(value, ast.BoolOp) else self._translate_test(value)
            for value in node.values
        ]
        return f" {_OPERATORS[type(node.op)]} ".join(operands)

    def translate(self, node: ast.expr) -> str:
        """Return C with the same value as `node`. Raises TranslationError if it is outside the subset."""
        match node:
            case ast.Constant(int(value)):
                return str(int(value))
            case ast.Name(name) if name in self.variable_types:
                self.read_variables.add(name)
                return name
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self._global_names:
                return self._global_names[ast.unparse(node)]
            case ast.Subscript(pointer, index) if self.infer_type(pointer) != INTEGER_TYPE:
                return f"{self._translate_operand(pointer)}[{self.translate(index)}]"
            case ast.UnaryOp(ast.Not(), operand):
                return f"!({self.translate_condition(operand)})"
            case ast.UnaryOp(ast.USub() | ast.Invert() as operator, operand):
                return _OPERATORS[type(operator)] + self._translate_operand(operand)
            case ast.BinOp():
                return self._translate_arithmetic(node)
            case ast.Compare(first, operators, others) if all(type(item) in _OPERATORS for item in operators):
                operands = [self._translate_operand(operand) for operand in (first, *others)]
                triples = zip(operands, operators, operands[1:], strict=False)
                return " && ".join(f"{left} {_OPERATORS[type(operator)]} {right}" for left, operator, right in triples)
            case ast.BoolOp():
                return self.translate_condition(node) if _is_boolean(node) else self._translate_selection(node)
            case ast.IfExp(condition, if_true, if_false):
                branches = f"{self._translate_operand(if_true)} : {self._translate_operand(if_false)}"
                return f"({self.translate_condition(condition)}) ? {branches}"
            case ast.Call(ast.Name(name), arguments, []):
                return self._translate_call(node, name, arguments)
        raise TranslationError(node)

    def add_temporary(self, purpose: str) -> str:
        """Declare an integer variable that no source name can collide with, and return its name."""
        name = f"radiofix_{purpose}{len(self.variable_types)}"
        self.variable_types[name] = INTEGER_TYPE
        self.read_variables.add(name)
        return name

    def _translate_selection(self, node: ast.BoolOp) -> str:
        """Return `a and b` or `a or b`, whose result is one of the operands in Python, and only 0 or 1 in C."""
        text = self._translate_operand(node.values[-1])
        for value in reversed(node.values[:-1]):
            if isinstance(node.op, ast.And):
                text = f"(({self.translate_condition(value)}) ? {text} : 0)"
            else:
                operand = self.add_temporary("operand")
                text = f"(({operand} = {self.translate(value)}) ? {operand} : {text})"
        return text

    def _translate_test(self, node: ast.expr) -> str:
        """Return an operand of `&&` or `||`."""
        is_comparison = isinstance(node, ast.Compare) and len(node.ops) == 1
        return self.translate(node) if is_comparison else self._translate_operand(node)

    def _translate_operand(self, node: ast.expr) -> str:
        """Return C that binds tighter than any operator. The two languages differ in precedence."""
        text = self.translate(node)
        is_primary = isinstance(node, ast.Constant | ast.Name | ast.Attribute | ast.Subscript)
        is_helper_call = isinstance(node, ast.BinOp) and self._find_helper(node) is not None
        return text if is_primary or is_helper_call else f"({text})"

    def _find_helper(self, node: ast.BinOp) -> str | None:
        wrapping_helpers = _WRAPPING_HELPER_BY_OPERATOR if node.lineno in self._wrapping_lines else {}
        return (_HELPER_BY_OPERATOR | wrapping_helpers).get(type(node.op))

    def _translate_arithmetic(self, node: ast.BinOp) -> str:
        has_pointer = {self.infer_type(node.left), self.infer_type(node.right)} != {INTEGER_TYPE}
        helper = self._find_helper(node)
        if has_pointer or not (helper or type(node.op) in _OPERATORS):
            raise TranslationError(node)
        if helper:
            return f"{helper}({self.translate(node.left)}, {self.translate(node.right)})"
        return f"{self._translate_operand(node.left)} {_OPERATORS[type(node.op)]} {self._translate_operand(node.right)}"

    def _translate_call(self, node: ast.Call, name: str, arguments: list[ast.expr]) -> str:
        if name == "int" or name in POINTER_TYPES:
            [argument] = arguments
            result_type = self.infer_type(node)
            if self.infer_type(argument) == result_type and not isinstance(argument, ast.Attribute):
                return self.translate(argument)
            # A pointer is converted by way of an integer, since a direct cast is warned about for its alignment.
            is_pointer_to_pointer = INTEGER_TYPE not in (result_type, self.infer_type(argument))
            casts = f"({result_type})({INTEGER_TYPE})" if is_pointer_to_pointer else f"({result_type})"
            return casts + self._translate_operand(argument)
        function = _HELPER_BY_BUILTIN.get(name) or self._global_names.get(name)
        if not function:
            raise TranslationError(node)
        return f"{function}({', '.join(map(self.translate, arguments))})"


def _is_boolean(node: ast.expr) -> bool:
    """Return whether the value of an expression is always False or True."""
    match node:
        case ast.Compare() | ast.UnaryOp(ast.Not()):
            return True
        case ast.BoolOp(values=values):
            return all(map(_is_boolean, values))
    return False
