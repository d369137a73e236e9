"""The radiofix firmware's entry points. On a board, importing this package selects and mounts the firmware archive."""

import sys

from .loader import POINTER, mount_archive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .roles.tag.user_api import UserTag


def _select_firmware() -> None:
    """Import this package's other modules from the active archive, or from one that is pending verification."""
    global __path__
    try:
        with open(POINTER) as file:
            fields = file.read().split(" ")
    except OSError:
        return  # an exported tracker has no archive
    archive_path = fields[0]
    if len(fields) > 1:
        from .boot import rollback

        archive_path = rollback.choose(fields)
    __path__ = mount_archive(archive_path)  # type: ignore[assignment]


def run() -> None:
    """Run the role that this board was flashed with. The `main.py` that `radiofix flash` writes calls it."""
    from .boot import launcher

    launcher.run()


def start() -> "UserTag":
    """Return the tag, for your own program. Raises RuntimeError on a board that was not flashed as a tag."""
    from .boot import entry_points

    return entry_points.start_tag()


if sys.platform == "esp32":
    _select_firmware()
