"""The interface of a source of device readings: listening anchors, ESPresense nodes or Home Assistant's scanners."""

from abc import ABC, abstractmethod

from .tracking import DeviceTracker


class DeviceSource(ABC):
    """Passes the readings of one kind of receiver to `devices`. Construction registers it with the session."""

    def __init__(self, devices: DeviceTracker) -> None:
        self._devices = devices
        self._session = devices.session
        self._session.sources.append(self._step)
        devices.sources.append(self.get_online_until_s)

    @abstractmethod
    def reload_site(self) -> None:
        """Load the site's receivers and devices. The monitor calls it after site.toml has changed."""

    @abstractmethod
    def poll(self, now_s: float) -> None:
        """Pass the pending readings to `DeviceTracker.add_reading`. `now_s` is the steady time."""

    @abstractmethod
    def get_online_until_s(self, anchor: str) -> float:
        """Return the latest steady time at which `anchor` was reporting; -inf if it is down or is another source's."""

    def _step(self) -> None:
        self.poll(self._session.clock.time())
        self._devices.step()
