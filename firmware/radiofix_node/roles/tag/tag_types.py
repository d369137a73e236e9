"""The tag, as the modules that it loads on demand see it. Only the type checker reads this; it is never shipped."""

from typing import Any, Protocol

from ...hal.hal_types import JsonObject
from ...network.backlog import Backlog
from ...network.radio_uplink import RadioUplink
from ...network.serial_uplink import SerialUplink
from ...network.uplink_types import Uplink
from ...positioning.kernel_runner import Kernel
from ...runtime.context import Node
from ...tracker import ZoneState
from .phase_marker import PhaseMarker
from .sleep_scheduler import FixScheduler


class TagState(Protocol):
    """The public state of `fix_loop.Tag`."""

    node: Node
    radio_uplink: RadioUplink
    serial_uplink: SerialUplink | None
    uplink: Uplink  # the serial uplink if the tag has one, else the radio uplink
    kernel: Kernel | None
    backlog: Backlog
    scheduler: FixScheduler
    phase_marker: PhaseMarker | None
    zone_state: ZoneState | None  # loaded on first use
    odometry: Any  # a `tag_odometry.TagOdometry` after first use, and None before; that module imports this one
    has_optional_fields: object  # true if every record may have some
    classifies_rooms: bool  # whether the model gives a room and no position
    file_mask: int  # which optional files the release has
    last_fix_ms: int  # a tick count, or -1 before the first fix
    values: JsonObject  # from the user's program, for the next fix
    pending_status_count: int  # status messages to send without a request
    restart_ms: int  # the duration of the last start from deep sleep, or 0
    queue_state: list[int]  # of the flash queue, by the indices `messages.QUEUE_*`; empty if the queue is
    max_upload_ms: int

    def get_model_id(self) -> int:
        """Return the model's id, or 0 without a model."""

    def send_report(self, after_beacons: bool, /) -> None:
        """Send the newest fix, and those that the host lacks."""

    def apply_ack(self) -> None:
        """Drop the fixes that the uplink's last acknowledgement covers."""

    def spill_backlog(self) -> None:
        """Move all unacknowledged fixes but the newest from RAM to flash."""

    def stop(self, sleep_duration_ms: int, /) -> None:
        """Turn the radio off, and save the state for a boot in `sleep_duration_ms`."""
