"""The interface of a role. Only the type checker reads this module; the build never ships it."""

from typing import Protocol


class Role(Protocol):
    """A node's main program. Its constructor takes the `Node`."""

    def run(self) -> None:
        """Run the main loop. It returns only to request a restart."""

    def stop(self, sleep_duration_ms: int, /) -> None:
        """Turn the radios off, and save the state for a boot in `sleep_duration_ms`."""
