"""Adds device tracking to a monitor: the sources of readings, the devices' model, and its recalibration."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from radiofix_codegen.model.model_types import Model

from ..errors import RadiofixError, format_names
from ..monitor.loop import Listener, Monitor
from ..monitor.recalibration import Recalibrator
from ..site.device_list import find_unmatchable_devices
from ..training.ranging import MIN_ANCHOR_COUNT
from .devices.listeners import ListenerSource
from .devices.model_selection import select_device_model, update_model
from .devices.source import DeviceSource
from .devices.tracking import DeviceTracker
from .espresense.source import EspresenseSource
from .home_assistant.client import HomeAssistantClient
from .home_assistant.publisher import RoomPublisher
from .home_assistant.source import HomeAssistantSource
from .mqtt.broker import Broker

log = logging.getLogger(__name__)


@contextmanager
def lock_log(log_path: Path, source_option: str = "espresense") -> Iterator[None]:
    """Hold the right to log one source's readings to `log_path`. Raises RadiofixError if another process has it."""
    log_path = log_path.resolve()
    lock = FileLock(log_path.with_name(f"{log_path.name}.{source_option}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise RadiofixError(
            f"another `radiofix monitor --{source_option}` is writing to {log_path}; a second would log every fix twice"
        ) from None
    try:
        yield
    finally:
        lock.release()


class _ModelUpdater:
    """Gives `devices` its model, and follows site.toml and the model history.

    If `is_optional`, there is no model until enough anchors have positions. Otherwise construction raises
    RadiofixError if there is no usable model.
    """

    def __init__(self, devices: DeviceTracker, model_path: Path | None, is_optional: bool) -> None:
        self._devices = devices
        self._model_path = model_path
        self._is_optional = is_optional
        self._is_stored = False
        try:
            self.reload_site()
        except RadiofixError as error:
            if not is_optional:
                raise
            log.warning("Devices get rooms, and no coordinates: %s", error)

    def reload_site(self) -> None:
        """Select the model, or adapt it to the anchors' positions. Raises RadiofixError if none fits them."""
        session = self._devices.session
        if current_model := self._devices.model:
            new_model = update_model(session, current_model, self._is_stored)
            if new_model.anchor_positions != current_model.anchor_positions:
                self._devices.set_model(new_model)
        elif not self._is_optional or len(session.site.to_device_site().positioned_anchors) >= MIN_ANCHOR_COUNT:
            new_model, self._is_stored = select_device_model(session, self._model_path)
            self._devices.set_model(new_model)

    def apply_history_model(self, model: Model) -> None:
        """Use the history's new `model`, if the devices' model is the one in the history."""
        if self._is_stored:
            self._devices.set_model(model)


def attach_devices(
    monitor: Monitor,
    recalibrator: Recalibrator,
    model_path: Path | None,
    espresense_broker: Broker | None,
    home_assistant: HomeAssistantClient | None = None,
) -> list[Listener]:
    """Locate the site's devices in `monitor`, and return the further listeners that it must call.

    Raises RadiofixError if there is no usable model.
    """
    session = monitor.session
    site = monitor.session.site
    if not (espresense_broker or home_assistant) and (names := find_unmatchable_devices(site)):
        log.warning(
            "Listening anchors cannot identify %s: give an address, an iBeacon, an Eddystone UID or an IRK",
            format_names(names),
        )
    devices = DeviceTracker(session, None)
    model_updater = _ModelUpdater(devices, model_path, is_optional=bool(home_assistant and not model_path))
    device_recalibrator = recalibrator if site.to_device_site() is site else Recalibrator(session, is_for_devices=True)
    device_recalibrator.on_model_change.append(model_updater.apply_history_model)
    listeners: list[Listener] = [] if device_recalibrator is recalibrator else [device_recalibrator]
    monitor.coverage_sources.append(
        lambda node: devices.get_coverage_time_s(node, monitor.site_state.latest_fixes.get(node))
    )
    sources: list[DeviceSource] = [ListenerSource(devices)]
    if espresense_broker:
        sources.append(EspresenseSource(espresense_broker, devices))
    if home_assistant:
        sources.append(HomeAssistantSource(home_assistant, devices))
        listeners.append(RoomPublisher(home_assistant, monitor))
    monitor.on_site_change += [
        devices.reload_site,
        *(source.reload_site for source in sources),
        model_updater.reload_site,
    ]
    return listeners
