"""The ESP-NOW radio. Every frame is a broadcast, so there is one peer however large the site."""

import espnow

import network

from ..viper import const, micropython

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..viper import BoxedBool
    from .hal_types import JsonObject, TickSource

_BROADCAST = b"\xff" * 6
_MAX_CONSECUTIVE_FAILURES = const(4)
_STATS_RX_DROPPED = const(4)  # an index into `ESPNow.stats()`


class EspNowRadio:
    """The Wi-Fi interface and its ESP-NOW driver. The driver's ring buffer drops the new frame when it is full."""

    def __init__(self, clock: "TickSource", channel: int, txpower_dbm: float, rx_ring_bytes: int) -> None:
        self._clock = clock
        self._channel = channel
        self._txpower_dbm = txpower_dbm
        self.is_on = False
        self.is_low_on_memory = False  # set when the BLE stack has leaked the system heap
        self.startup_ms = 0  # the duration of the last `turn_on`
        self.error_count = 0  # of sends and receives
        self._consecutive_failures = 0
        network.WLAN(network.WLAN.IF_AP).active(False)  # a soft reset leaves it active, which would prevent sleep
        self.wlan = network.WLAN(network.WLAN.IF_STA)
        self.turn_on()  # ESP-NOW does not start Wi-Fi by itself
        self._actual_txpower_dbm = self.wlan.config("txpower")
        self._actual_channel = self.wlan.config("channel")  # a C6 may ignore the channel that was set
        self._driver = espnow.ESPNow()
        self._driver.config(rxbuf=rx_ring_bytes)
        self._driver.active(True)
        self._driver.add_peer(_BROADCAST)
        # A frame longer than the buffer would make the driver discard the whole ring, and any device can send one.
        self.rx_buffer = bytearray(espnow.MAX_DATA_LEN)
        self.rx_fields: "list[Any]" = [None, self.rx_buffer, 0, 0]  # of the last frame; see `driver_fields`
        # `receive_into(rx_fields, 0)` reads the next frame and returns its size, or 0 if none is queued. A timeout
        # above 0 would poll only every 10 ms. It raises ValueError if a dual-core chip reads a half-written frame.
        self.receive_into: "Callable[[list[Any], int], int]" = self._driver.recvinto

    def turn_on(self) -> None:
        """Start Wi-Fi on the site's channel, if it is off."""
        if not self.is_on:
            clock = self._clock
            start_ms = clock.ticks_ms()
            self.wlan.active(True)
            self.is_on = True
            self.apply_settings()
            self.startup_ms = clock.ticks_diff(clock.ticks_ms(), start_ms)

    def apply_settings(self) -> None:
        """Set the channel and transmit power, and disable power saving. Sleep and Wi-Fi scans change the channel."""
        self.wlan.config(channel=self._channel, txpower=self._txpower_dbm, pm=self.wlan.PM_NONE)

    def turn_off(self) -> None:
        """Stop Wi-Fi, if it is on."""
        if self.is_on:
            self.wlan.active(False)
            self.is_on = False

    def close(self) -> None:
        """Stop ESP-NOW and Wi-Fi."""
        self._driver.active(False)
        self.turn_off()

    @micropython.viper
    def send_frame(self, frame: "memoryview", blocking: "BoxedBool") -> None:
        """Broadcast `frame`. Use `blocking` if the radio may be turned off next. A failure is counted, not raised."""
        try:
            # The published stubs omit that `send` takes any buffer.
            self._driver.send(_BROADCAST, frame, blocking)  # type: ignore[call-overload,unused-ignore]
            self._consecutive_failures = 0
        except OSError:
            self.error_count = int(self.error_count) + 1
            self._consecutive_failures = int(self._consecutive_failures) + 1

    def needs_restart(self, max_senders: int) -> bool:
        """Return whether only a reset can help: the peers table is too large, sends keep failing, or memory is low."""
        return (
            len(self._driver.peers_table) > max_senders
            or self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES
            or self.is_low_on_memory
        )

    def get_health(self) -> "JsonObject":
        """Return the radio's fields of a status message."""
        dropped_count = self._driver.stats()[_STATS_RX_DROPPED] + self.error_count
        return {"txpower": self._actual_txpower_dbm, "tuned": self._actual_channel, "dropped": dropped_count}
