"""The translation of integer Python to C keeps Python's results, and rejects what it cannot keep."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radiofix_codegen.c_export.expressions import TranslationError
from radiofix_codegen.c_export.functions import translate_functions
from radiofix_codegen.generate import get_template_environment
from support.c_programs import build_program

# Each template joins subexpressions without parentheses, so that Python's precedence decides.
TEMPLATES = (
    *(f"{{}} {operator} {{}}" for operator in ("+", "-", "&", "|", "^")),
    *(f"({{}} {operator} {{}})" for operator in ("<", "==", ">=", "!=")),
    "({} & 255) * ({} % 100 - 50)",
    "({}) // ({} | 1)",
    "({}) % ({} | 1)",
    "(({}) % 1000 - 500 << ({} & 7))",
    "(-{} >> ({} & 7))",
    "({} < {} <= 3)",
    "({} if b and not a or a > 2 else ~int({}))",
    "({} > 0 and {} < 0 or a == b)",
    "min({}, abs({}))",
    "max({}, {})",
    "({} or {})",
    "({} and {} or b)",
)
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "0", "3", "-7", "_LIMIT"]),
    lambda operands: st.builds(str.format, st.sampled_from(TEMPLATES), operands, operands),
    max_leaves=8,
)
ARGUMENTS = [(a, b) for a in (-1000, -7, -1, 0, 2, 999) for b in (-13, 0, 1, 64)]
LIMIT = -5


def run_in_c(source, function_names):
    """Return the result of each function for each of ARGUMENTS."""
    functions = translate_functions(source, {name: f"c_{name}" for name in function_names}, {"_LIMIT": f"({LIMIT})"})
    calls = ["static const int arguments[][2] = {", *(f"{{{a}, {b}}}," for a, b in ARGUMENTS), "};"]
    for name in function_names:
        calls.append(f"for (int i = 0; i < {len(ARGUMENTS)}; i++)")
        calls.append(f'printf("%ld ", (long)c_{name}(arguments[i][0], arguments[i][1]));')
    includes = [f"#include <{name}.h>" for name in ("limits", "stdint", "stdio")]
    prelude = get_template_environment().get_template("c/prelude.h.j2").render()
    Path("main.c").write_text("\n".join([*includes, prelude, functions, "int main(void) {", *calls, "}"]))
    program = build_program("main.c", options=["-w", "-O0"])  # generated expressions are often constant or redundant
    return list(map(int, subprocess.run([program], capture_output=True, check=True).stdout.split()))


def run_in_python(source, function_names):
    namespace = {"_LIMIT": LIMIT}
    exec(source, namespace)
    return [int(namespace[name](a, b)) for name in function_names for a, b in ARGUMENTS]


@settings(max_examples=3)
@given(st.lists(EXPRESSIONS, min_size=40, max_size=40, unique=True))
def test_expressions_have_pythons_values(expressions):
    names = [f"function{index}" for index in range(len(expressions))]
    source = "\n".join(f"def {name}(a, b):\n    return {text}" for name, text in zip(names, expressions, strict=True))
    assert run_in_c(source, names) == run_in_python(source, names)


def test_statements_run_as_in_python():
    source = """
def halve(a, b):
    return a // 2

def iterate(a, b):
    '''A docstring.'''
    a = total = a + 1  # the value is evaluated once
    while True:
        b += 5
        if b > 70:
            break
        elif b & 1:
            continue
        else:
            total -= halve(b, 0)
    for index in range(a % 5, b, 7):
        b -= 9  # does not move the limit
        index += 1
        total += index
    return total * 3 + a
"""
    assert run_in_c(source, ["halve", "iterate"]) == run_in_python(source, ["halve", "iterate"])


@pytest.mark.parametrize(
    "statement",
    [
        "return a / 2",
        "return 0.5",
        "for i in range(a, b, -1): pass",
        "return missing",
        "return a[0]",
        "a, b = b, a",
        "a = ptr8(b)",
    ],
)
def test_code_outside_the_subset_is_rejected(statement):
    with pytest.raises(TranslationError):
        translate_functions(f"def function(a, b):\n    {statement}", {"function": "function"}, {})
