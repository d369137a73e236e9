"""Types of the hardware layer. Only the type checker reads this module; the build never ships it."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from ..viper import Buffer

JsonObject: TypeAlias = dict[str, Any]


class TickSource(Protocol):
    """The part of `hardware.Clock` that a driver uses."""

    ticks_ms: Callable[[], int]
    ticks_diff: Callable[[int, int], int]


class WakeSource(Protocol):
    """The part of `hardware.Power` that a driver uses."""

    def was_woken_by_pin(self) -> bool:
        """Return whether a pin ended the last sleep."""


class AesCipher(Protocol):
    """An instance of `cryptolib.aes`."""

    def encrypt(self, source: Buffer, target: Buffer, /) -> object:
        """Encrypt whole blocks from `source` into `target`, which may be the same buffer."""


AesFunction: TypeAlias = Callable[[Buffer, Buffer], object]  # a bound `AesCipher.encrypt`
AesFactory: TypeAlias = Callable[..., AesCipher]  # takes a key, a mode and for CBC an initialisation vector
