"""The tag's main program: runs the user's app if there is one, and otherwise takes a fix at each interval."""

from ...viper import const
from .fix_loop import HAS_APP, Tag

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...runtime.context import Node

_WATCHDOG_MARGIN_MS = const(30_000)  # added to the longest interval, since the watchdog may count during light sleep


class TagRole:
    """Implements `Role`."""

    def __init__(self, node: "Node") -> None:
        self.tag = tag = Tag(node)
        self.stop = tag.stop
        self.link = tag.radio_uplink.link
        if node.is_verifying_release:
            from ...ota import install

            install.verify_tag_hardware(node, self.link.radio, tag.scanner)

    def run(self) -> None:
        """Take fixes forever. Returns only to retry an app that has failed."""
        tag = self.tag
        node = tag.node
        node.power.start_watchdog(node.settings["still_interval_ms"] + _WATCHDOG_MARGIN_MS)
        if tag.file_mask & HAS_APP:
            from . import app_runner

            if not app_runner.run_app(tag):
                return
        if not tag.has_optional_fields:
            tag.fixes_per_collection = tag.scanner.max_fixes_per_collection
        take_fix = tag.take_fix
        wait_for_fix = tag.wait_for_fix
        wait_for_fix()
        while True:
            take_fix()
            wait_for_fix(True)
