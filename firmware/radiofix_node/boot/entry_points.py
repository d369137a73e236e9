"""A node's entry points other than its standard main.py: the host's self-test, and the user's program."""

import gc

from ..hal.driver_fields import RX_RSSI
from ..protocol import messages
from ..runtime.context import create_node
from ..viper import const
from . import startup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..network.radio_link import RadioLink
    from ..roles.tag.fix_loop import Tag
    from ..roles.tag.user_api import UserTag
    from ..runtime.context import Node

_WATCHDOG_MARGIN_MS = const(30_000)
_PING_COUNT = const(12)
_PING_TIMEOUT_MS = const(200)  # times _PING_COUNT, it exceeds the interval between an anchor's beacons
_MIN_RELIABLE_RSSI_DBM = const(-80)  # a weaker anchor may miss the pings of a working transmitter


def _test_transmitter(node: "Node", link: "RadioLink") -> str:
    """Return "answered" if a ping gets a reply, "unanswered" if only a strong beacon is received, else "alone"."""
    is_anchor_in_range = False
    link.radio.turn_on()
    for _ in range(_PING_COUNT):
        node.power.feed_watchdog()
        link.send_ping()
        deadline_ms = node.clock.get_deadline(_PING_TIMEOUT_MS)
        while kind := link.wait_for_frame(1 << messages.REPLY | 1 << messages.BEACON, deadline_ms):
            if kind == messages.REPLY:
                return "answered"
            is_anchor_in_range = is_anchor_in_range or link.rx_fields[RX_RSSI] > _MIN_RELIABLE_RSSI_DBM
    return "unanswered" if is_anchor_in_range else "alone"


def self_test() -> None:
    """Install the staged release, start the role, and print the result of the transmitter test. The name is frozen."""
    node = create_node()
    try:
        role = startup.start_role(node)
    except Exception as error:
        if node.is_verifying_release:
            from ..ota import install
            from ..runtime import rtc_state

            install.reject_release(node, str(error))
            rtc_state.resave_state(node)
        raise
    try:
        print(_test_transmitter(node, role.link) if hasattr(role, "link") else "")
    finally:
        role.stop(0)


def start_tag() -> "UserTag":
    """Return the tag that `startup.run` started for an app, or start one for the user's main.py. The name is frozen.

    Raises RuntimeError if the board was not flashed as a tag.
    """
    if startup.running_role is None:
        node = create_node()
        if node.identity["role"] != "tag":
            raise RuntimeError("this board was flashed as %s, and only a tag takes fixes" % node.identity["role"])
        if node.rollback_deadline_ms:  # the rollback check started a watchdog, which this program may rarely feed
            remaining_ms = max(node.rollback_deadline_ms - node.clock.get_rtc_ms(), 0)
            node.power.start_watchdog(remaining_ms + _WATCHDOG_MARGIN_MS)
        try:
            startup.running_role = startup.start_role(node)
        except Exception as error:
            if node.is_verifying_release or node.rollback_deadline_ms:  # only a reset restores the previous version
                from . import crash_handling

                crash_handling.handle_crash(node, None, error)
                node.power.reset()
            raise
        gc.threshold(-1)
    from ..roles.tag.user_api import UserTag

    tag: "Tag" = startup.running_role.tag  # type: ignore[attr-defined]
    return UserTag(tag)
