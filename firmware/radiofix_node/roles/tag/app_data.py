"""Lets an app open its data files by their path in its directory. Only an app that has such files loads this."""

import builtins

from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_EROFS = const(30)


def redirect_open(directory: str, data_paths: "list[str]") -> None:
    """Make `open` find `data_paths` in `directory`, and raise OSError for a write, which an update would discard.

    The working directory cannot be changed instead, since the firmware's own paths are relative to it.
    """
    original = builtins.open

    def open_file(file: "Any", mode: str = "r", *arguments: "Any", **options: "Any") -> "Any":
        if isinstance(file, str):
            relative = file[file.index("/") + 1 :] if file.startswith("/") or file.startswith("./") else file
            if relative in data_paths:
                if mode.strip("rbt"):
                    raise OSError(_EROFS, "%s is a data file of the app, and read-only" % relative)
                file = directory + "/" + relative
        return original(file, mode, *arguments, **options)

    builtins.open = open_file
