"""Implements `cryptolib` and kernel loading on CPython, for hosts without a MicroPython that has Viper."""

import importlib
import sys
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


class aes:
    """`cryptolib.aes`, for encryption only. As on a board, the CBC chain continues across calls."""

    def __init__(self, key: bytes, mode: int, iv: bytes = b"") -> None:
        self._encryptor = Cipher(algorithms.AES(bytes(key)), modes.ECB() if mode == 1 else modes.CBC(iv)).encryptor()

    def encrypt(self, data: Any, target: Any) -> None:
        """Encrypt `data` into the start of `target`."""
        target[: len(data)] = self._encryptor.update(data)


def _pop_firmware_modules() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "radiofix_node"}


def load_kernel(name: str) -> Any:
    """Load the node's generated module `name`, whose file on CPython holds the kernel's source."""
    # The kernel runner imports the host's radiofix_node, which the node's flattened copy in lib/ would shadow.
    node_modules = _pop_firmware_modules()
    node_search_path = sys.path[:]
    sys.path.remove("lib")
    try:
        runner = importlib.import_module("radiofix_codegen.runners.cpython")
    finally:
        sys.path[:] = node_search_path
        _pop_firmware_modules()
        sys.modules.update(node_modules)
    return runner.load_kernel(Path(sys.path[0], f"{name}.mpy").read_text())
