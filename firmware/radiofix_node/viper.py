"""CPython definitions of the names that MicroPython's compiler has built in. The build drops imports of this module.

In a Viper function, both arms of `a if c else b` must be integers or both objects, or it miscompiles silently. A
tuple assignment can create objects, so assign one name on each line. A parameter that is annotated `int` or `bool` is
converted to a machine word. `BoxedInt` and `BoxedBool` avoid that for a value that is only passed on.

A bytecode function whose locals and stack need more than 11 words gets its frame from the heap, and the allocation can
cost more than the function. Those that run at every fix stay below that, or are compiled to machine code.

Reading an attribute costs a Viper function about 100 instructions, and looking up a method several times as many.
Unpacking a tuple costs about 10 for each item. So a function that runs for every frame unpacks the buffers and the
bound methods that it needs from one attribute, whose name ends in `_refs`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias, TypeVar

    Function = TypeVar("Function")
    Buffer: TypeAlias = bytes | bytearray | memoryview
    BoxedInt: TypeAlias = int
    BoxedBool: TypeAlias = bool
    Pointer: TypeAlias = Any  # Viper indexes it like an array of integers, with no bounds check


def const(value: int) -> int:
    """Return `value`. MicroPython substitutes it at compile time."""
    return value


def inline(function: "Function") -> "Function":
    """Return `function` unchanged. The build replaces each call of it by the one expression that it returns.

    Its module may hold only constants and inline functions, since no node loads it.
    """
    return function


class micropython:
    """The decorators that select MicroPython's machine code emitters."""

    @staticmethod
    def viper(function: "Function") -> "Function":
        """Return `function` unchanged."""
        return function

    native = viper


def ptr8(buffer: "Pointer") -> "Pointer":
    """Return a view of `buffer` as unsigned bytes."""
    return buffer


def ptr16(buffer: "Pointer") -> "Pointer":
    """Return a view of `buffer` as unsigned 16-bit integers."""
    return memoryview(buffer).cast("B").cast("H")


def ptr32(buffer: "Pointer") -> "Pointer":
    """Return a view of `buffer` as 32-bit words. They are unsigned here and signed on a chip, so rely on neither."""
    return memoryview(buffer)[: len(buffer) & ~3].cast("I")
