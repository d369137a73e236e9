"""Boots a virtual node: installs the stubs, mounts the flash, runs main.py, and then serves the REPL."""

import builtins
import gc
import os
import random
import sys

from . import (
    bluetooth,
    clock,
    costs,
    counting,
    esp32,
    espnow,
    flash,
    heaps,
    machine,
    network,
    protocol,
    repl,
    tasks,
    terminal,
)
from .core import core

_BANNER = (
    b"ESP-ROM:virtual\r\nrst:0x1 (POWERON),boot:0xd (SPI_FAST_FLASH_BOOT)\r\nload:0x3fcd5820,len:0xf28~\xfe\x80\r\n"
)
_ballast: tuple = ()
_builtin_import = builtins.__import__
_REPLACED_MODULES = {"bluetooth": bluetooth, "espnow": espnow, "machine": machine, "network": network, "time": clock}
_REPLACED_MODULES.update(esp32=esp32, _asyncio=tasks)
_WRAPPED_MODULES = {"select": terminal.Select(), "sys": terminal.System(), "gc": costs.Collector()}
_WRAPPED_MODULES["micropython"] = terminal.MicroPython()
_MODULES = dict(_REPLACED_MODULES, cryptolib=costs.Library(), binascii=costs.Library(), **_WRAPPED_MODULES)


def _is_firmware_scope(scope: "dict | None") -> bool:
    """Return whether the importer is firmware or user code. On CPython, other libraries need the real modules."""
    return bool(costs.ON_MICROPYTHON or not scope or scope.get("__name__", "radiofix_node").startswith("radiofix_node"))


def _import_on_board(
    name: str, scope: "dict | None" = None, _locals: object = None, from_list: tuple = (), level: int = 0
) -> object:
    """Replace `__import__`, so that the firmware gets the stubs and a timed kernel."""
    if name == "fusion" and not level and not costs.ON_MICROPYTHON:
        return sys.modules["stubs.on_cpython"].load_kernel(name)
    if name == "kernel" and not level:
        return costs.TimedKernel(
            _builtin_import(name) if costs.ON_MICROPYTHON else sys.modules["stubs.on_cpython"].load_kernel(name)
        )
    if not level and name in _MODULES and _is_firmware_scope(scope):
        return _MODULES[name]
    return _builtin_import(name, scope, None, from_list, level)


def _limit_free_heap(reserve: list) -> None:
    """Fill the heap that the stubs left free, and then free the block that was reserved before they loaded."""
    global _ballast
    gc.collect()
    try:
        while True:
            _ballast = (_ballast,)
    except MemoryError:
        reserve[0] = None
    gc.collect()


def _enable_counting(block_device: flash.BlockDevice) -> None:
    """Exclude the stubs from the allocated bytes. `binascii` allocates on a chip too, so unwrap it."""
    bluetooth.BLE().invoke_handler = counting.call_counted
    del _MODULES["binascii"]
    for name in set(_MODULES) - {"sys", "micropython", "_asyncio"}:
        _MODULES[name] = counting.UncountedProxy(_MODULES[name])
    stream = terminal.System.stdin = terminal.System.stdout = counting.UncountedProxy(terminal.stream)  # type: ignore[assignment]
    stream.buffer = stream  # type: ignore[attr-defined]
    flash.mount_device(counting.UncountedProxy(block_device))


def boot(reserve: list) -> None:
    """Run the node until the host ends the process. A nonempty `reserve[0]` becomes the firmware's only free heap."""
    config = core.config
    random.seed(config["seed"])
    if costs.ON_MICROPYTHON:
        block_device = flash.mount()
    else:
        os.chdir(config["directory"])
        sys.path.insert(0, "lib")
    if config["cause"] != protocol.SOFT_RESET:
        core.send_record(protocol.POWER, protocol.BOOTING)
        core.send_record(protocol.OUTPUT, 0, _BANNER)
        core.wait(core.now_us + protocol.BOOT_US, False)
    core.send_record(protocol.POWER, protocol.AWAKE)
    for name, value in (("print", terminal.print_text), ("__import__", _import_on_board)):
        setattr(builtins, name, value)
    heaps.record_baseline()
    if config["cause"] != protocol.SOFT_RESET and "main.py" in os.listdir():
        with open("main.py", "rb") as file:
            source = file.read()
        if reserve[0]:
            _limit_free_heap(reserve)
        if config["count"] == "bytes":
            _enable_counting(block_device)
            builtins.__import__ = _builtin_import  # an import hook would add to the counts
            sys.modules.update(_MODULES)  # type: ignore[arg-type]
        terminal.stream.write(repl.execute(source, {}))
    repl.serve(config["cause"] == protocol.SOFT_RESET)
