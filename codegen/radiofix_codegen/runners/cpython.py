"""Runs a kernel's source under CPython, with memory views in place of Viper's pointers."""

import ast
import io
from collections.abc import Buffer, Callable
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

from radiofix_node.positioning.kernel_runner import Kernel
from radiofix_node.positioning.model_table import Table
from radiofix_node.positioning.replay import replay_scans

from ..generate import Program
from ..model.model_types import Array
from .batch import Batch
from .fused_replay import replay_fused_scans

_OFFSET_BITS = 28  # an emulated address is buffer index << 28 | offset


class ArithmeticTrapError(Exception):
    """The kernel did an operation that works on CPython or 64-bit MicroPython, but is wrong on a 32-bit chip."""


class KernelModule(NamedTuple):
    """The attributes that `import kernel` gives on a node."""

    MODEL_ID: int
    step: Callable[[Buffer, int, Buffer, Buffer], int]
    WORD_COUNT: int = 0  # only an odometry kernel has these two
    PERSISTENT_WORD_COUNT: int = 0


class _AddressSpace:
    """The three buffers of a kernel call, with Viper's conversions between addresses and pointers."""

    def __init__(self, table: Buffer, scan: Buffer, state: Buffer) -> None:
        self._table = table
        self._scan = scan
        self.state = state
        self._views = [memoryview(buffer).cast("B") for buffer in (table, scan, state)]
        self.table_pointer = self._views[0]
        self.scan_pointer = self._views[1].cast("H")
        self.state_pointer = self._views[2].cast("i")

    def get_address(self, pointer: memoryview) -> int:
        """Implement Viper's `int(pointer)`. A pointer extends to the end of its buffer, which gives its offset."""
        index = 0 if pointer.obj is self._table else 1 if pointer.obj is self._scan else 2
        return (index << _OFFSET_BITS) + len(self._views[index]) - pointer.nbytes

    def create_cast(self, item_format: Literal["B", "H", "i"]) -> Callable[[Any], memoryview]:
        """Return Viper's `ptr8`, `ptr16` or `ptr32`, which takes an address or a pointer."""
        views = self._views
        offset_mask = 2**_OFFSET_BITS - 1
        is_bytes = item_format == "B"

        def cast_pointer(source: Any) -> memoryview:
            view: memoryview = views[source >> _OFFSET_BITS][source & offset_mask :] if type(source) is int else source
            return view if is_bytes else view.cast(item_format)  # raises TypeError for a misaligned address

        return cast_pointer


def _check_int32(value: int) -> int:
    if not -(2**31) <= value < 2**31:
        raise ArithmeticTrapError(f"{value} overflows 32 bits")
    return value


def _check_non_negative(value: int) -> int:
    if value < 0:
        raise ArithmeticTrapError(f"index or loaded value {value} is negative")
    return value


def _check_shift(bit_count: int) -> int:
    if not 0 <= bit_count < 32:
        raise ArithmeticTrapError(f"shift by {bit_count} bits; expected 0 to 31")
    return bit_count


class _TrapInserter(ast.NodeTransformer):
    """Wraps every result, shift, index and load in a check. Results on a line that ends in `# may wrap` are exempt."""

    def __init__(self, source: str) -> None:
        lines = enumerate(source.splitlines(), 1)
        self._wrapping_lines = {number for number, line in lines if line.endswith("# may wrap")}

    @staticmethod
    def _wrap(check: Callable[[int], int], node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(check.__name__, ast.Load()), [node], [])

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.LShift | ast.RShift):
            node.right = self._wrap(_check_shift, node.right)
        if isinstance(node.op, ast.RShift | ast.BitAnd) or node.lineno in self._wrapping_lines:
            return node
        return self._wrap(_check_int32, node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        assert isinstance(node.target, ast.Name)
        value = ast.copy_location(ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value), node)
        return ast.Assign([node.target], self.visit_BinOp(value))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.slice = self._wrap(_check_non_negative, node.slice)
        return self._wrap(_check_non_negative, node) if isinstance(node.ctx, ast.Load) else node


class _ConstantFolder(ast.NodeTransformer):
    """Inlines each `const`, as MicroPython's compiler does, and removes imports, decorators and annotations."""

    def __init__(self) -> None:
        self._constants: dict[str, ast.expr] = {}

    def visit_Import(self, node: ast.stmt) -> None:
        return None

    visit_ImportFrom = visit_Import

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("const"), [value])):
                self._constants[name] = value
                return None
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._constants.get(node.id, node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        node.returns = None
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)


@lru_cache(maxsize=16)
def _compile_kernel(source: str, traps: bool) -> CodeType:
    tree = _ConstantFolder().visit(ast.parse(source))
    if traps:
        tree = ast.fix_missing_locations(_TrapInserter(source).visit(tree))
    return compile(tree, "kernel.py", "exec")


def load_kernel(source: str, traps: bool = False) -> KernelModule:
    """Compile a kernel's source. With `traps`, its `step` raises ArithmeticTrapError where a chip would be wrong."""
    namespace: dict[str, Any] = {"__builtins__": {}}
    namespace |= {check.__name__: check for check in (_check_int32, _check_non_negative, _check_shift)}
    exec(_compile_kernel(source, traps), namespace)
    memory: _AddressSpace | None = None

    def step(table: Buffer, elapsed_ms: int, scan: Buffer, state: Buffer) -> int:
        nonlocal memory
        if memory is None or memory.state is not state:
            memory = _AddressSpace(table, scan, state)
            namespace.update(
                int=memory.get_address,
                ptr8=memory.create_cast("B"),
                ptr16=memory.create_cast("H"),
                ptr32=memory.create_cast("i"),
            )
        status: int = namespace["step"](memory.table_pointer, elapsed_ms, memory.scan_pointer, memory.state_pointer)
        return status

    return KernelModule(
        step=step, **{name: namespace[name] for name in KernelModule._fields if name.isupper() and name in namespace}
    )


def run_batch(program: Program, batch: Batch, traps: bool = False) -> Array:
    """Return the results, (scans, RESULT_WORDS). `traps` is as for `load_kernel`."""
    kernel = Kernel(Table(program.table), load_kernel(program.source, traps))
    output = io.BytesIO()
    records = io.BytesIO(batch.encode_records())
    if batch.odometry_inputs is None:
        replay_scans(kernel, records, output)
    else:
        replay_fused_scans(kernel, load_kernel(program.odometry_source, traps), records, output)
    return batch.decode_results(output.getvalue())
