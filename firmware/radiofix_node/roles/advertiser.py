"""An anchor of a BLE site. ESP-NOW fails while BLE is on, so it pauses BLE briefly to contact the host."""

import gc
import random

from ..network.radio_uplink import RadioUplink
from ..protocol import messages
from ..scanning.advertisements import BleRadio
from ..viper import const
from . import commands

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..hal.hal_types import JsonObject
    from ..runtime.context import Node

_AD_HEADER = b"\x1b\xff\xff\xff"  # length, manufacturer data, and the company id that is reserved for tests
_ADVERTISING_INTERVAL_MS = const(100)  # the ESP32's minimum for a non-connectable advertisement
_FAST_POLL_INTERVAL_MS = const(1000)  # between contacts with the host after a start or a command
_FAST_POLL_COUNT = const(10)
_JITTER_DIVISOR = const(8)
_STATUS_PERMILLE = const(800)  # of the status interval; less than the shortest jittered poll interval


class AdvertiserRole:
    """Implements `Role`: sends authenticated BLE advertisements, and polls the host over ESP-NOW."""

    def __init__(self, node: "Node") -> None:
        self.node = node
        self.clock = node.clock
        self.uplink = RadioUplink(node)
        self.link = self.uplink.link
        self.ble = BleRadio(node, self.uplink.radio)
        self.link.radio.turn_off()
        self._next_status_ms = node.clock.ticks_ms()
        self._fast_polls_left = _FAST_POLL_COUNT
        if node.is_verifying_release:  # both radios must fit in memory
            self.ble.turn_on()
            self.ble.turn_off()

    def run(self) -> None:
        """Alternate between BLE and ESP-NOW until a restart is needed."""
        while True:
            duration_ms = _FAST_POLL_INTERVAL_MS if self._fast_polls_left else 1000 * self.node.settings["status_s"]
            if not self._poll_host(self.run_ble_phase(duration_ms)):
                return
            gc.collect()

    def run_ble_phase(self, duration_ms: int) -> int:
        """Advertise for about `duration_ms`. Returns the size of a message that it wrote to the link: here 0."""
        self.ble.turn_on()
        self.advertise_until(self.get_jittered_deadline(duration_ms), self._sleep_until)
        self.ble.turn_off()
        return 0

    def _sleep_until(self, deadline_ms: int) -> None:
        self.clock.sleep_ms(self.clock.get_remaining_ms(deadline_ms))

    def get_jittered_deadline(self, duration_ms: int) -> int:
        """Return a deadline up to 1/8 earlier than `duration_ms`, so that two anchors' pings do not keep colliding."""
        return self.clock.get_deadline(duration_ms - random.randrange(duration_ms // _JITTER_DIVISOR))

    def advertise_until(self, deadline_ms: int, wait_until: "Callable[[int], None]") -> None:
        """Advertise until `deadline_ms`. Each advertisement has a new sequence number, so a tag detects a replay."""
        node = self.node
        clock = self.clock
        while clock.get_remaining_ms(deadline_ms) > 0:
            sequence = node.allocate_sequence()
            frame = self.link.codec.encrypt_frame(messages.ADVERTISEMENT, 0, node.number, node.boot_count, sequence, 0)
            self.ble.stack.gap_advertise(1000 * _ADVERTISING_INTERVAL_MS, _AD_HEADER + bytes(frame), connectable=False)
            node.power.feed_watchdog()
            wait_until(clock.get_earlier(clock.get_deadline(_ADVERTISING_INTERVAL_MS), deadline_ms))

    def _poll_host(self, message_size: int) -> bool:
        """Ping with the message in the link, and execute the host's commands. Returns False to request a restart."""
        node = self.node
        uplink = self.uplink
        node.power.feed_watchdog()
        uplink.send_report(message_size, False)
        flags = uplink.ack[messages.ACK_FLAGS] if uplink.ack else 0
        uplink.ack = ()
        self._fast_polls_left = _FAST_POLL_COUNT if flags else max(self._fast_polls_left - 1, 0)
        self.handle_flags(flags)
        if self.clock.get_remaining_ms(self._next_status_ms) <= 0:
            flags |= messages.REQUEST_STATUS
            self._next_status_ms = self.get_jittered_deadline(_STATUS_PERMILLE * node.settings["status_s"])
        is_staged = commands.handle_commands(node, uplink, flags, self.get_health)
        uplink.radio.turn_off()
        return not (is_staged or uplink.needs_restart() or node.is_rollback_due())

    def handle_flags(self, flags: int) -> None:
        """Handle the command flags of each poll. A hook for subclasses."""

    def get_health(self) -> "JsonObject":
        """Return the role's fields of a status message."""
        return self.uplink.get_health()

    def stop(self, sleep_duration_ms: int) -> None:
        """Turn both radios off, and save the site time."""
        self.ble.turn_off()
        self.link.radio.close()
        from ..runtime import rtc_state

        rtc_state.save_state(self.node, {"time": self.uplink.get_state()}, [], sleep_duration_ms)
