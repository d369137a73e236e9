"""Checks that a node's firmware and model fit a chip's RAM."""

lazy from radiofix_codegen.generate import Program

from ..errors import RadiofixError
from .boards import Board

# A test holds the first three to their measurement on MicroPython for RV32IMC. The fourth is an estimate.
TAG_BYTES = 44_000  # of Python's heap, without a model
BLE_BYTES = 6_000  # added by BLE scanning
LISTENER_BYTES = 44_000
DEVICE_BYTES = 220  # for each listed device, if it has an IRK
# The firmware's machine code by role, rounded up. A test compares these with the compiled modules.
MACHINE_CODE_BYTES = {
    "tag": 22_000,
    "ble tag": 26_000,
    "listener": 16_000,
    "advertiser": 13_000,
    "anchor": 18_000,
    "gateway": 21_000,
    "meter": 8_000,
}
BLE_TABLE_BYTES = 4_700  # the size of a model table that fits beside BLE on an ESP32-C3
_RECOMMENDED_FRACTION = 0.75  # of the free RAM, because training's size limits exclude the kernel's state
_HEAP_MARGIN_BYTES = 5_000  # for garbage, fragmentation and modules that are loaded on demand
_BLE_MARGIN_BYTES = 2_400  # in addition, since a BLE tag's heap must never grow


def compute_ram_bytes(program: Program, kernel: bytes) -> int:
    """Return the RAM that the table, the compiled `kernel` and the kernel's buffers occupy."""
    return len(program.table) + len(kernel) + program.state_bytes + program.scan_bytes


def _compute_free_bytes(board: Board, python_bytes: int, code_bytes: int, uses_ble: bool) -> int:
    """Return the RAM left beside `python_bytes` of objects and `code_bytes` of machine code. It may be negative.

    Python's heap and the system heap share `board.heap_bytes`. With BLE, Python's heap has a limit of its own too.
    """
    free_bytes = board.heap_bytes - code_bytes * (not board.code_in_iram)
    if uses_ble and board.ble_heap_bytes:
        free_bytes = min(free_bytes, board.ble_heap_bytes - code_bytes * board.code_in_heap)
    return free_bytes - python_bytes - _HEAP_MARGIN_BYTES


def compute_model_capacity_bytes(board: Board) -> int:
    """Return the RAM that an ESP-NOW tag on `board` has for a model's table, kernel and buffers."""
    return _compute_free_bytes(board, TAG_BYTES, MACHINE_CODE_BYTES["tag"], uses_ble=False)


def check_tag_memory(board: Board, radio: str, data_bytes: int = 0, kernel_bytes: int = 0) -> None:
    """Raise RadiofixError unless a tag fits `board`. `data_bytes` is the model's table and state."""
    uses_ble = radio == "ble"
    python_bytes = TAG_BYTES + (BLE_BYTES + _BLE_MARGIN_BYTES) * uses_ble
    code_bytes = MACHINE_CODE_BYTES["ble tag" if uses_ble else "tag"]
    free_bytes = _compute_free_bytes(board, python_bytes, code_bytes, uses_ble)
    # Where BLE limits Python's heap, a kernel in the system heap does not count against that limit.
    is_kernel_separate = uses_ble and bool(board.ble_heap_bytes) and not board.code_in_heap
    if free_bytes < 0:
        raise RadiofixError(f"the {board.chip} has too little memory for a BLE tag; use an ESP32, an S3 or a C3")
    if (needed_bytes := data_bytes + kernel_bytes * (not is_kernel_separate)) > free_bytes:
        limit_bytes = int(free_bytes * _RECOMMENDED_FRACTION)
        option = f"--max-bytes {(limit_bytes + kernel_bytes * is_kernel_separate) // 1024 * 1024}"
        hint = f"train with {option}"
        if is_kernel_separate:  # training may choose a smaller kernel, and give what that saves to the table
            hint = f"learn with {option}, or train with --max-table-bytes {limit_bytes}"
        raise RadiofixError(
            f"the model needs {needed_bytes:,} bytes of RAM and {board.name} has {free_bytes:,}"
            f"{' beside BLE' if uses_ble else ''}; {hint}"
        )


def check_listener_memory(board: Board, device_count: int) -> None:
    """Raise RadiofixError unless a listening anchor with a table of `device_count` entries fits `board`."""
    max_devices = _compute_free_bytes(board, LISTENER_BYTES, MACHINE_CODE_BYTES["listener"], True) // DEVICE_BYTES
    if device_count > max_devices:
        capacity = f"for only {max_devices} devices" if max_devices > 0 else "too little for a listening anchor"
        raise RadiofixError(f"the {board.chip} has memory {capacity}; use an ESP32 or an S3")
