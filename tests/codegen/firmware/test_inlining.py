"""The expansion of inline functions by the firmware build."""

import pytest

from radiofix_codegen.firmware.flatten import flatten_module
from radiofix_codegen.firmware.sources import BuildError, FirmwareSources

LIBRARY = '''
from .viper import inline
OFFSET = 3
_PRIVATE = 1

@inline
def add_offset(value):
    """A docstring."""
    return value + OFFSET

@inline
def square_with_offset(value):
    return add_offset(value) * add_offset(value)

@inline
def add_private(value):
    return value + _PRIVATE

@inline
def add_one(value):
    value += 1
    return value
'''


def flatten_caller(directory, text, module="caller"):
    (directory / "viper.py").write_text("def inline(function): pass")
    (directory / "library.py").write_text(LIBRARY)
    (directory / "caller.py").write_text("from . import library\nfrom .library import add_offset\n" + text)
    return flatten_module(FirmwareSources(directory), module, True)


def test_nested_calls_keep_their_precedence_and_lines_and_need_no_import(tmp_path):
    text = "def compute(value):\n    if 2 * add_offset(\n        library.square_with_offset(value) << 1\n    ) == 70:\n"
    flat = flatten_caller(tmp_path, text + "        raise ValueError\n")
    assert not flat.eager_imports
    namespace = {}
    exec(flat.text, namespace)
    namespace["compute"](0)
    with pytest.raises(ValueError, match=r"^$") as error:
        namespace["compute"](1)
    assert error.tb.tb_next.tb_lineno == 7


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("library.square_with_offset(input())", "it reads value 2 times"),
        ("library.add_private(1)", "_PRIVATE is neither a parameter nor a public constant"),
        ("library.add_one(1)", "its body must be one return statement"),
        ("add_offset(value=1)", "expected 1 positional arguments"),
    ],
)
def test_a_call_that_cannot_be_inlined_fails_with_its_line(tmp_path, call, cause):
    with pytest.raises(BuildError, match=rf"caller, line 3: cannot inline \w+: {cause}"):
        flatten_caller(tmp_path, call)


def test_a_module_with_inline_functions_is_never_shipped(tmp_path):
    with pytest.raises(BuildError, match="library defines the inline function add_offset"):
        flatten_caller(tmp_path, "", "library")
