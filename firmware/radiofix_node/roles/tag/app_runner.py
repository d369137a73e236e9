"""Runs the program that the user has deployed to a tag, and reports its state."""

import io
import json
import sys

from ...hal import storage
from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...hal.hal_types import JsonObject
    from .fix_loop import Tag

_RETRY_DELAY_MS = const(300_000)  # after a failure the tag runs without the program, so that it can be updated
_STATUS_COUNT = const(3)  # a status is not acknowledged, so a crash and a recovery are reported several times


def _read_manifest(directory: str) -> "JsonObject":
    """Return the manifest of the app in the release `directory`, or an empty one for the source that 0.2.0 stored."""
    with open(directory + "/" + storage.APP, "rb") as file:
        is_manifest = file.read(len(storage.APP_MANIFEST_PREFIX)) == storage.APP_MANIFEST_PREFIX.encode()
        return json.loads(file.read()) if is_manifest else {}


def _execute_app(directory: str, manifest: "JsonObject") -> None:
    if not manifest:
        exec(compile(storage.read_text(directory + "/" + storage.APP), storage.APP, "exec"), {"__name__": "__main__"})
        return
    directory += "/" + storage.APP_DIRECTORY
    if manifest["data"]:
        from . import app_data

        app_data.redirect_open(directory, manifest["data"])
    for path in (directory + "/" + storage.APP_LIBRARY_DIRECTORY, directory):
        if storage.get_size(path) >= 0:  # each entry slows every later import
            sys.path.insert(0, path)
    __import__(storage.APP_ENTRY_MODULE)


def _find_location(error: Exception, source_paths: "list[str]") -> str:
    """Return " (file, line N)" for the innermost frame of `error` in one of `source_paths`, or an empty string."""
    sys.print_exception(error, traceback := io.StringIO())
    location = ""
    for line in traceback.getvalue().split("\n"):
        fields = line.split('"')  # File "path", line N, in function
        if len(fields) == 3 and fields[1] in source_paths and fields[2].startswith(", line "):
            location = " (%s,%s)" % (fields[1], fields[2].split(",")[1])
    return location


def run_app(tag: "Tag") -> bool:
    """Run the program, and return True if it ends normally. After a failure, take fixes until the retry is due."""
    node = tag.node
    manifest = _read_manifest(node.release_directory)
    tag.app_status = {"app_name": manifest.get("name", ""), "app_version": manifest.get("version", ""), "app_crash": 0}
    if node.power.reset_cause == "watchdog":
        node.crash = "app: took no fix for too long"
    else:
        if not node.are_files_unchanged:  # not after each scheduled deep sleep
            tag.pending_status_count = _STATUS_COUNT if node.crash else 1
        try:
            _execute_app(node.release_directory, manifest)
            return True
        except SystemExit:
            return True
        except Exception as error:
            summary = node.hardware.load_peripherals().report_exception(error)
            node.crash = "app: " + summary + _find_location(error, manifest.get("sources", [storage.APP]))
    tag.app_status["app_crash"] = node.allocate_sequence()
    tag.pending_status_count = _STATUS_COUNT
    retry_ms = node.clock.get_deadline(_RETRY_DELAY_MS)
    while node.clock.get_remaining_ms(retry_ms) > 0 or storage.get_size(storage.INCOMING) >= 0:
        tag.wait_for_fix()
        tag.take_fix()
    return False
