"""An ESP-NOW anchor: replies to pings, sends beacons, and forwards messages between tags and a gateway."""

import gc
import random
import struct

from ..hal import driver_fields
from ..network.ack_cache import AckCache
from ..network.radio_link import RadioLink
from ..network.reply_queue import MAX_EARLY_MS, NO_REPLY, ReplyQueue
from ..network.routing import Route
from ..network.send_queue import SendQueue
from ..network.site_clock import ROUNDING_MS, SiteClock
from ..protocol import frame_fields, messages, reply_slots
from ..protocol.ticks import add_ticks, subtract_ticks
from ..viper import const, micropython, ptr8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hal_types import JsonObject
    from ..ota.download import Download
    from ..runtime.context import Node
    from ..viper import BoxedInt

_KIND_MASK = const(
    1 << messages.PING | 1 << messages.REPORT | 1 << messages.BEACON | 1 << messages.UPLINK | 1 << messages.DOWNLINK
)
_ENCRYPTION_MS = const(1)  # from taking a frame off the queue to its transmission
_MAX_FRAME_AGE_MS = const(2000)  # an anchor's frame with an older site time is a replay
# In ping mode, beacons only maintain the routes and the clock, so they are rarer and further apart.
_PING_MODE_BEACON_CYCLES = const(10)
_PING_MODE_SLOT_FACTOR = const(20)
_PING_MODE_ROUTE_TIMEOUT_S = const(11)
_BEACON_MODE_ROUTE_TIMEOUT_S = const(3)
_MIN_BEACON_DELAY_MS = const(4)  # so that the slot that was just used is not scheduled again
# In beacon mode, other frames are kept out of the beacon slots and of these margins around them.
_BEFORE_BEACONS_MS = const(3)
_AFTER_BEACONS_MS = const(1)
_MAX_COLLECTION_MS = const(10)
_FETCH_RETRY_MS = const(300)
_MAX_FETCH_ATTEMPTS = const(30)
_MAX_PEERS = const(700)  # each takes 80 bytes in the driver's table, which only a restart clears
_REPLAY_GUARD_CAPACITY = const(768)
_RX_RING_BYTES = const(8000)
_JOIN_ATTEMPTS = const(4)
_JOIN_TIMEOUT_MS = const(60)  # plus as much jitter
_MAX_REPORTED_NEIGHBOURS = const(12)


class AnchorRole:
    """Implements `Role` as an event loop over received frames, queued frames and timers."""

    # Pings and beacons allocate nothing. Garbage is collected after this many routed messages and seconds in total.
    events_per_collection = 48

    def __init__(self, node: "Node") -> None:
        self.node = node
        self.clock = node.clock
        self.link = RadioLink(node, node.create_radio(_RX_RING_BYTES), _REPLAY_GUARD_CAPACITY)
        self._slot_count: int = node.settings["slots"]
        self._slot = reply_slots.get_slot(node.number, self._slot_count)
        self._is_beacon_mode = node.settings["mode"] == "beacon"
        self._status_interval_s: int = node.settings["status_s"]
        route_timeout_s = _BEACON_MODE_ROUTE_TIMEOUT_S if self._is_beacon_mode else _PING_MODE_ROUTE_TIMEOUT_S
        self.route = Route(node.number, route_timeout_s)
        self._send_queue = SendQueue(node.clock)
        self._ack_cache = AckCache()
        self._site_clock = SiteClock(node.clock, self.link)
        self._reply_queue = ReplyQueue(node.clock, self.link, self.route, self._ack_cache, self._slot)
        self._download: "Download | None" = None
        self._fetch_attempts = self._uptime_s = 0
        self._garbage_event_count = self.events_per_collection
        # The timers, as tick counts.
        self._next_fetch_ms = 0
        self._next_beacon_ms = self._next_maintenance_ms = self.clock.ticks_ms()
        self._next_timer_ms = self._next_beacon_ms  # the earliest of those three
        self._next_task_ms = self._next_timer_ms  # the earlier of that and the first queued frame
        self.next_event_ms = self._next_timer_ms  # the earlier of that and the first reply
        self.is_status_due = True

    def stop(self, sleep_duration_ms: int) -> None:
        """Turn the radio off, and save the node's counters."""
        self.link.radio.close()
        from ..runtime import rtc_state

        rtc_state.save_state(self.node, {}, [], sleep_duration_ms)

    def run(self) -> None:
        """Join the site, and serve it until a restart is needed."""
        self.join_site()
        self._run_event_loop()

    @micropython.viper
    def _run_event_loop(self) -> None:
        """Handle frames, replies and tasks in the order of their times, until a task requests a restart."""
        link = self.link
        reply_queue = self._reply_queue
        site_clock = self._site_clock
        rx_buffer, rx_fields, get_time_lead_ms, _ = link.rx_refs
        ticks_ms = self.clock.ticks_ms
        wait_for_frame = link.wait_for_frame
        add_reply = reply_queue.add_reply
        send_reply = reply_queue.send_reply
        run_next_task = self._run_next_task
        handle_anchor_frame = self._handle_anchor_frame
        forward_tag_message = self._forward_tag_message
        pop_ack = self._ack_cache.pop_ack
        number = int(self.node.number)
        window_ms = reply_slots.get_window_ms(int(self._slot_count))
        max_window_ms = reply_slots.get_max_window_ms(int(self._slot_count))
        while True:
            event_ms = int(self._next_task_ms)
            reply_ms = int(reply_queue.due_ms)
            if reply_ms != NO_REPLY and subtract_ticks(reply_ms, event_ms) < 0:
                event_ms = reply_ms
            if subtract_ticks(event_ms, int(ticks_ms())) <= 0:
                if event_ms == reply_ms:
                    send_reply()
                elif not run_next_task():
                    return
                continue
            self.next_event_ms = event_ms
            kind = int(wait_for_frame(_KIND_MASK, event_ms))
            if kind == 0:
                continue
            _, _, rssi_dbm, raw_arrival_ms = rx_fields
            arrival_ms = int(raw_arrival_ms) & messages.TICK_MASK
            time_lead_ms = int(get_time_lead_ms())
            is_fresh = time_lead_ms >= int(site_clock.join_lead_ms)  # else it may be a replay from before this boot
            frame = ptr8(rx_buffer)
            if kind == messages.PING:
                if subtract_ticks(int(ticks_ms()), arrival_ms) < max_window_ms:
                    add_reply(rssi_dbm, arrival_ms, is_fresh)
                arrival_ms = add_ticks(arrival_ms, window_ms)  # forward only after all anchors have replied
            elif kind != messages.REPORT:
                lead_ms = time_lead_ms - subtract_ticks(arrival_ms, int(link.sync_ticks_ms))  # of the sender's clock
                if (
                    is_fresh
                    and lead_ms >= -_MAX_FRAME_AGE_MS
                    and frame_fields.read_sender(frame) <= messages.MAX_ANCHOR
                ):
                    handle_anchor_frame(rx_buffer, rssi_dbm, arrival_ms, lead_ms)
                else:
                    link.rejected_count = int(link.rejected_count) + 1
                continue
            elif is_fresh:  # the tag has just received the beacons, so its acknowledgement is discarded
                pop_ack(frame_fields.read_sender(frame), link.tx_buffer, messages.MESSAGE_OFFSET)
            if is_fresh and frame_fields.read_destination(frame) == number and frame_fields.read_message_size(frame):
                reply_ms = int(reply_queue.due_ms)
                if reply_ms != NO_REPLY and subtract_ticks(reply_ms, int(ticks_ms())) <= MAX_EARLY_MS:
                    send_reply()  # forwarding first would make it late
                forward_tag_message(rx_buffer, arrival_ms)

    def forward_uplink(self, message: "bytes | bytearray", due_ms: int) -> None:
        """Queue a routed `message` for the parent. It is dropped if there is no route."""
        if self.route.parent:
            self._queue_frame(due_ms, messages.UPLINK, self.route.parent, message)

    def join_site(self) -> None:
        """Get the site time and a route from the replies to a ping. Without a reply, start a new era."""
        link = self.link
        for _ in range(_JOIN_ATTEMPTS):
            link.send_ping()
            deadline_ms = self.clock.get_deadline(_JOIN_TIMEOUT_MS + random.randrange(_JOIN_TIMEOUT_MS))
            while link.wait_for_frame(1 << messages.REPLY, deadline_ms):
                frame = link.rx_buffer
                if (sender := frame_fields.read_sender(frame)) <= messages.MAX_ANCHOR:
                    cost = frame[messages.MESSAGE_OFFSET + messages.REPLY_COST_OFFSET]
                    self.route.update_neighbour(sender, link.rx_fields[driver_fields.RX_RSSI], cost, 0)
                    if not link.span:
                        self._site_clock.synchronize_time()
            if link.span:
                break
        else:
            self._site_clock.start_era()
        self._schedule_beacon()

    def _schedule_beacon(self) -> None:
        period_ms = messages.BEACON_CYCLE_MS * (1 if self._is_beacon_mode else _PING_MODE_BEACON_CYCLES)
        slot_ms = self._slot * messages.BEACON_SLOT_MS * (1 if self._is_beacon_mode else _PING_MODE_SLOT_FACTOR)
        delay_ms = (slot_ms - self._site_clock.get_site_ms() - _MIN_BEACON_DELAY_MS) % period_ms + _MIN_BEACON_DELAY_MS
        self._next_beacon_ms = self.clock.get_deadline(delay_ms - _ENCRYPTION_MS)
        self._update_next_task()

    def _update_next_task(self) -> None:
        get_earlier = self.clock.get_earlier
        self._next_timer_ms = get_earlier(self._next_beacon_ms, self._next_maintenance_ms)
        if self._download:
            self._next_timer_ms = get_earlier(self._next_timer_ms, self._next_fetch_ms)
        self._next_task_ms = self._send_queue.get_next_deadline(self._next_timer_ms)

    @micropython.native
    def _queue_frame(self, due_ms: int, kind: int, destination: int, message: "bytes | bytearray") -> None:
        """Queue a frame. It is encrypted only when it is sent, so that sequence numbers increase on the air."""
        if self._is_beacon_mode:
            site_ms = self._site_clock.get_site_ms() + self.clock.get_remaining_ms(due_ms)
            phase_ms = (site_ms + _BEFORE_BEACONS_MS) % messages.BEACON_CYCLE_MS
            reserved_ms = _BEFORE_BEACONS_MS + _AFTER_BEACONS_MS + self._slot_count * messages.BEACON_SLOT_MS
            due_ms = self.clock.ticks_add(due_ms, max(reserved_ms - phase_ms, 0))
        self._send_queue.add_frame(due_ms, kind, destination, message)
        self._next_task_ms = self._send_queue.get_next_deadline(self._next_timer_ms)

    @micropython.native
    def _run_next_task(self) -> bool:
        """Send the queued frame or run the timer that is due. Returns False to request a restart."""
        clock = self.clock
        link = self.link
        if self._next_task_ms != self._next_timer_ms:
            _, kind, destination, message = self._send_queue.frames.pop(0)
            self._send_frame(kind, destination, link.write_message(message))
            self._next_task_ms = self._send_queue.get_next_deadline(self._next_timer_ms)
        elif self._next_task_ms == self._next_beacon_ms:
            link.tx_buffer[messages.MESSAGE_OFFSET + messages.BEACON_COST_OFFSET] = self.route.cost
            link.tx_buffer[messages.MESSAGE_OFFSET + messages.BEACON_PARENT_OFFSET] = self.route.parent
            size = messages.BEACON_BYTES
            if self._is_beacon_mode:
                size += self._ack_cache.write_beacon_acks(link.tx_buffer, messages.MESSAGE_OFFSET + size)
            self._send_frame(messages.BEACON, 0, size)
            self._schedule_beacon()
        else:
            is_maintenance_due = clock.get_remaining_ms(self._next_maintenance_ms) <= 0
            can_continue = self.run_maintenance() if is_maintenance_due else self._request_chunk()
            self._update_next_task()
            return can_continue
        return True

    @micropython.native
    def _send_frame(self, kind: int, destination: int, size: int) -> None:
        link = self.link
        clock = self.clock
        elapsed_ms = clock.ticks_diff(clock.ticks_ms(), link.sync_ticks_ms) + _ENCRYPTION_MS
        link.radio.send_frame(link.encrypt_frame(kind, destination, size, elapsed_ms), False)

    @micropython.viper
    def _handle_anchor_frame(
        self, rx_buffer: bytearray, rssi_dbm: "BoxedInt", arrival_ms: "BoxedInt", lead_ms: int
    ) -> None:
        """Process another anchor's frame. Its sender's site time is `lead_ms` ahead of this anchor's."""
        frame = ptr8(rx_buffer)
        kind = int(frame[messages.KIND_OFFSET])
        size = frame_fields.read_message_size(frame)
        if kind == messages.BEACON and size >= messages.BEACON_BYTES:
            if lead_ms > ROUNDING_MS:  # all anchors follow the fastest clock, so a replay cannot set the time
                self._site_clock.synchronize_time()
                if lead_ms > messages.BEACON_SLOT_MS:
                    self._schedule_beacon()
            cost = frame[messages.MESSAGE_OFFSET + messages.BEACON_COST_OFFSET]
            parent = frame[messages.MESSAGE_OFFSET + messages.BEACON_PARENT_OFFSET]
            self.route.update_neighbour(frame_fields.read_sender(frame), rssi_dbm, cost, parent)
        elif kind == messages.UPLINK and size:
            hop_count = int(frame[messages.MESSAGE_OFFSET + messages.HOP_COUNT_OFFSET])
            if hop_count < messages.MAX_HOPS:
                self._forward_rx_message(messages.MESSAGE_OFFSET - 1, hop_count + 1, arrival_ms)
        elif kind == messages.DOWNLINK:
            self.handle_downlink(self.link.copy_rx_message())

    @micropython.viper
    def _forward_tag_message(self, rx_buffer: bytearray, due_ms: "BoxedInt") -> None:
        """Forward the message in a tag's frame, after a header that names the tag as its origin."""
        frame = ptr8(rx_buffer)
        frame[messages.MESSAGE_OFFSET - 2] = frame[messages.SENDER_OFFSET + 1]  # the origin is little-endian
        frame[messages.MESSAGE_OFFSET - 1] = frame[messages.SENDER_OFFSET]
        self._forward_rx_message(messages.MESSAGE_OFFSET - messages.FIRST_HOP_HEADER_BYTES, 1, due_ms)

    def _forward_rx_message(self, start: int, hop_count: int, due_ms: int) -> None:
        """Forward the received frame from `start` on, where `hop_count` and this anchor's number are written."""
        message = self.link.rx_buffer[start:]
        message[messages.HOP_COUNT_OFFSET] = hop_count
        message[messages.NEXT_HOP_OFFSET] = self.node.number
        self._garbage_event_count += 1
        self.forward_uplink(message, due_ms)

    def _send_to_host(self, message: bytes) -> None:
        header = struct.pack(messages.FIRST_HOP_HEADER, 1, self.node.number, self.node.number)
        self.forward_uplink(header + message, self.clock.ticks_ms())

    def handle_downlink(self, routed: "bytes | bytearray") -> None:
        """Forward or process a downlink message: a hop count, that many anchors from this one on, and the payload."""
        self._garbage_event_count += 1
        number = self.node.number
        now_ms = self.clock.ticks_ms()
        message = routed[messages.LAST_HOP_MESSAGE_OFFSET :]
        if not message or not routed[messages.HOP_COUNT_OFFSET] or routed[messages.NEXT_HOP_OFFSET] != number:
            return
        if routed[messages.HOP_COUNT_OFFSET] > 1:  # `message` then starts with the next anchor's number
            routed = bytes([routed[messages.HOP_COUNT_OFFSET] - 1]) + message
            self._queue_frame(now_ms, messages.DOWNLINK, message[0], routed)
        elif message[0] == messages.ACKS:
            for offset in range(1, len(message) - messages.ACK_BYTES + 1, messages.ACK_BYTES):
                if message[offset] == number and not message[offset + 1]:
                    self._handle_commands(message[offset + messages.ACK_FLAGS_OFFSET])
                else:
                    self._ack_cache.store_ack(message, offset)
        elif len(message) >= messages.CHUNK_HEADER_BYTES:
            if (destination := message[1] | message[2] << 8) != number:
                self._queue_frame(now_ms, messages.TAG_DOWNLINK, destination, message)
            elif self._download and self._download.accept_chunk(message):
                self._schedule_fetch()

    def _handle_commands(self, flags: int) -> None:
        if flags & messages.CONFIRM_FIRMWARE:
            self.node.confirm_firmware()
        if flags & (messages.REQUEST_STATUS | messages.CONFIRM_FIRMWARE):
            self.is_status_due = True
        if flags & messages.REQUEST_FETCH and not (self._download or self.node.rollback_deadline_ms):
            from ..ota.download import Download

            self._download = Download(self.node)
            self._schedule_fetch()

    def _schedule_fetch(self) -> None:
        self._fetch_attempts = 0
        self._next_fetch_ms = self.clock.ticks_ms()
        self._update_next_task()

    def _request_chunk(self) -> bool:
        """Request the download's next chunk, or end the download. Returns False once a release is staged."""
        download = self._download
        assert download
        self._fetch_attempts += 1
        self._next_fetch_ms = self.clock.get_deadline(_FETCH_RETRY_MS)
        if download.is_finished or self._fetch_attempts > _MAX_FETCH_ATTEMPTS:
            download.flush()
            self._download = None
        else:
            self._send_to_host(download.encode_request())
        return not download.is_staged

    def run_maintenance(self) -> bool:
        """Run the tasks that are due once a second. Returns False to request a restart."""
        node = self.node
        node.power.feed_watchdog()
        self._next_maintenance_ms = self.clock.get_deadline(1000)
        self._site_clock.rebase_time()
        self.route.advance_second()
        self._uptime_s += 1
        if self._uptime_s % self._status_interval_s == node.number % self._status_interval_s:  # staggered by number
            self.is_status_due = True
        if self._uptime_s % node.settings["ack_keep_s"] == 0:
            self._ack_cache.expire_acks()
        if self.is_status_due and self.route.cost != messages.NO_ROUTE:
            self.is_status_due = False
            self._send_to_host(node.encode_status(self.get_health()))
        self._garbage_event_count += 1
        if (
            self._garbage_event_count >= self.events_per_collection
            and not self._send_queue.frames
            and self._reply_queue.due_ms == NO_REPLY
            and self.clock.get_remaining_ms(self._next_beacon_ms) > _MAX_COLLECTION_MS
        ):
            self._garbage_event_count = 0
            gc.collect()
        return not (self.link.radio.needs_restart(_MAX_PEERS) or node.is_rollback_due())

    def get_health(self) -> "JsonObject":
        """Return the role's fields of a status message. Each neighbour and duplicate sender is reported once."""
        link = self.link
        fields = link.radio.get_health()
        fields["dropped"] += self._send_queue.dropped_count + self._reply_queue.dropped_count
        fields.update(parent=self.route.parent, heard=self.route.pop_neighbours(_MAX_REPORTED_NEIGHBOURS))
        fields.update(rejected=link.rejected_count, twin=link.replay_guard.duplicate_sender)
        link.replay_guard.duplicate_sender = 0
        return fields
