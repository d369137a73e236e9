"""An anchor that exchanges the site's messages with the host over its serial port."""

from ..network.serial_link import SerialLink
from ..protocol import messages
from ..protocol.ticks import add_ticks, subtract_ticks
from ..viper import const, micropython
from .anchor import AnchorRole

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hal_types import JsonObject
    from ..runtime.context import Node

_HOST_TIMEOUT_MS = const(5000)
_COST_WITHOUT_HOST = const(20)  # a gateway with a host is preferred, but routes to this one stay valid
_FIFO_REFILL_MS = const(5)  # the UART's FIFO drains in 11 ms, and is refilled once it is half empty
_QUEUE_BYTES = const(8000)


class GatewayRole(AnchorRole):
    """An anchor at the root of the routing tree. Its route cost is 0 while the host is connected."""

    events_per_collection = 128  # its heap has room for their 25 KB, and takes longer to collect

    def __init__(self, node: "Node") -> None:
        super().__init__(node)
        self._serial_link = SerialLink(node.hardware.load_peripherals().open_serial_port(), node.clock, _QUEUE_BYTES)
        serial_link = self._serial_link
        self._serial_refs = serial_link, serial_link.port.ipoll, serial_link.fill_fifo, node.clock.idle
        self._host_deadline_ms = node.clock.ticks_ms()
        self.route.make_root(_COST_WITHOUT_HOST)

    def join_site(self) -> None:
        """Join the site, and then serve the serial port whenever the radio is idle."""
        super().join_site()
        self.link.idle = self._serve_serial_port

    def forward_uplink(self, message: "bytes | bytearray", due_ms: int) -> None:
        """Queue `message` for the host, if it is connected. Without a reader, a USB write can block for 500 ms."""
        if not self.route.cost:
            self._serial_link.queue_message(message)

    @micropython.viper
    def _serve_serial_port(self) -> bool:
        """Read and write without blocking. Returns True after a host message, which may have changed the timers."""
        serial_link, ipoll, fill_fifo, idle = self._serial_refs
        for _ in ipoll(0):
            if self._read_host_message():
                return True
            break
        if not serial_link.queued_bytes:
            idle()
        elif not fill_fifo():
            clock = self.clock
            now_ms = clock.ticks_ms()
            refill_ms = add_ticks(int(now_ms), _FIFO_REFILL_MS)
            event_ms = int(self.next_event_ms)
            if int(clock.ticks_diff(refill_ms if subtract_ticks(refill_ms, event_ms) < 0 else event_ms, now_ms)) > 0:
                idle()
        return False

    def _read_host_message(self) -> bool:
        """Read the available input. Returns True if that completed a message, which has then been handled."""
        message = self._serial_link.poll_message()
        if message is None:
            return False
        if self.route.cost:  # the host has just connected
            self.is_status_due = True
        self.route.cost = 0
        self._host_deadline_ms = self.clock.get_deadline(_HOST_TIMEOUT_MS)
        if len(message) > 1 and message[messages.HOP_COUNT_OFFSET] == 0:  # a host without routes addresses this node
            message = bytes([1, self.node.number]) + message[1:]
        self.handle_downlink(message)
        return True

    def run_maintenance(self) -> bool:
        """Detect a disconnected host, and run the anchor's tasks. Returns False to request a restart."""
        if not self.route.cost and self.clock.get_remaining_ms(self._host_deadline_ms) < 0:
            self.route.cost = _COST_WITHOUT_HOST
        return super().run_maintenance()

    def get_health(self) -> "JsonObject":
        """Return the anchor's status fields, with the serial queue's losses included."""
        fields = super().get_health()
        fields["dropped"] += self._serial_link.dropped_count
        return fields
