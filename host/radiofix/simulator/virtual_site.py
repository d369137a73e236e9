"""A site's boards in one simulated building."""

import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from radiofix_codegen.model.anchor_ids import encode_anchor_id, normalise_anchor_name
from radiofix_codegen.model.model_types import Model
from radiofix_codegen.runners import micropython
from radiofix_node.hal import storage
from radiofix_node.protocol import messages

from ..energy.battery_model import ExtraLoad
from ..io.scans import Scans
from ..provisioning import node_files
from ..provisioning.app_bundle import App
from ..site import Site
from ..site.boards import load_board
from . import building_model, protocol_virtual
from .devices import build_advertisement
from .medium import Medium, Transceiver, get_radio_gain_db
from .supply_probe import SupplyProbe
from .virtual_board import VirtualBoard

_ADVERTISING_INTERVAL_US = 100_000
_MAC_BYTES = 6


class VirtualSite:
    """A context manager that owns the virtual boards and their medium.

    Anchors without a number are third-party devices: access points on a Wi-Fi site, and beacons on a BLE site.
    """

    def __init__(self, site: Site, key: bytes, seed: int = 0, board: str = "esp32c3", is_static: bool = False) -> None:
        self.site = site
        self.key = key
        self._board = load_board(board)
        self.interpreter = micropython.find_or_install_interpreter()
        self.medium = Medium(building_model.BuildingModel(site, seed), seed, is_static)
        self.time = self.medium.time
        self.sleep = self.medium.sleep
        self.boards: dict[str, VirtualBoard] = {}
        self.transceivers: dict[str, Transceiver] = {}
        self.roles: dict[str, str] = {}
        self._directory = tempfile.TemporaryDirectory(prefix="radiofix-")
        for anchor in site.anchors:
            if anchor.number is None:
                anchor_id = encode_anchor_id(anchor.name)
                transceiver = Transceiver(
                    self.medium, anchor.position, anchor_id if len(anchor_id) == _MAC_BYTES else None
                )
                self._register_transceiver(anchor.name, transceiver)
                self.medium.access_points.append(transceiver)
                if site.radio == "ble":
                    self.medium.set_advertisement(transceiver, _ADVERTISING_INTERVAL_US, build_advertisement(anchor_id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for board in self.boards.values():
            board.power_off()
        self._directory.cleanup()

    def _register_transceiver(self, name: str, transceiver: Transceiver) -> None:
        """Store `transceiver` as the node `name`, at that node's height."""
        self.transceivers[name] = transceiver
        if height_m := self.medium.building.get_relative_height_m(name):
            transceiver.set_relative_height(height_m)

    def get_port_url(self, name: str) -> str:
        """Return the pyserial URL of the board `name`."""
        return f"virtual://{self.boards[name].directory}"

    def add_blank_board(
        self, name: str, position: building_model.Position | building_model.Trajectory, **config: Any
    ) -> VirtualBoard:
        """Add a board with only MicroPython, which powers on within 1 s. `config` overrides the board's defaults."""
        directory = Path(self._directory.name, str(len(self.boards)))
        board = self.boards[name] = VirtualBoard(self.medium, position, self._board, directory, self.interpreter)
        self._register_transceiver(name, board)
        board.config |= config
        protocol_virtual.BOARDS[self.get_port_url(name)] = board
        board.schedule_power_on(self.medium.random.randrange(10**6))
        return board

    def add_node(
        self,
        name: str,
        role: str,
        position: building_model.Position | building_model.Trajectory,
        model: Model | None = None,
        app: App | bytes | None = None,
        interpreter: str | None = None,
        **config: Any,
    ) -> VirtualBoard:
        """Add a board that is already flashed as the node `name` with `role`. `app` may be one file's source."""
        if isinstance(app, bytes):
            app = App({storage.APP: app} if app else {})
        board = self.add_blank_board(name, position, **config)
        self.roles[name] = role
        board.interpreter = interpreter or self.interpreter
        march = micropython.query_architecture(board.interpreter) if board.interpreter else None
        number = messages.MAX_NODE if role == "meter" else self.site.get_node_number(name)
        identity = node_files.build_identity(self.site, self.key, role, number, self._board)
        release_files = node_files.build_release_files(self.site, identity, model, march, app)
        board.preload_files(
            node_files.build_firmware_files(identity, march) | node_files.build_installed_files(identity, release_files)
        )
        return board

    def add_anchors(self, **config: Any) -> str:
        """Add the numbered anchors, and return the first gateway's port.

        If the site declares no gateway, it is the first relay, or else the first anchor that does not listen.
        """
        anchors = [anchor for anchor in self.site.anchors if anchor.number]
        default = next((anchor for anchor in anchors if anchor.relay), min(anchors, key=lambda anchor: anchor.listen))
        gateways = self.site.gateways or [default]
        for anchor in anchors:
            self.add_node(anchor.name, "gateway" if anchor in gateways else "anchor", anchor.position, **config)
        return self.get_port_url(gateways[0].name)

    def add_meter(self, board_name: str, load: ExtraLoad) -> None:
        """Add a meter node, with an INA226 in the supply of the board `board_name` and of its extra `load`."""
        supply = self._board.supply[self.site.supply]
        wiring = {"chip": "ina226", "ohms": 0.1, "volts": supply.volts}
        meter = self.add_node("meter", "meter", self.site.anchors[0].position, meter=wiring)
        SupplyProbe(self.boards[board_name], meter, supply, load).send_steps()

    def add_moving_tags(self, model: Model) -> None:
        """Add each of the site's tags, with `model` and a random trajectory."""
        for tag in self.site.tags:
            self.add_node(tag.name, "tag", building_model.generate_trajectory(self.site, tag.number), model)

    def synthesize_survey(self, step_m: float, scans_per_point: int = 10) -> Scans:
        """Sample scans on a grid with spacing `step_m` directly from the building model, without running firmware."""
        site = self.site
        building = self.medium.building
        rng = np.random.default_rng(0)
        anchors = [anchor for anchor in site.anchors if site.is_measured_by_tags(anchor)]
        anchor_positions = [np.array(anchor.position) for anchor in anchors]
        points = site.compute_grid(step_m)
        positions = np.repeat(points, scans_per_point, 0)
        gain_db = np.full((len(positions), len(anchors)), get_radio_gain_db(site), float)
        heights_m = [building.get_relative_height_m(anchor.name) for anchor in anchors]
        anchor_means_dbm = [
            building.compute_mean_rssi_dbm(position, points, height_m)
            for position, height_m in zip(anchor_positions, heights_m, strict=True)
        ]
        means_dbm = np.array(anchor_means_dbm).T
        if not self.medium.is_static:
            means_dbm += np.array([building.compute_multipath_db(position, points) for position in anchor_positions]).T
            gains_db = {name: transceiver.gain_db for name, transceiver in self.transceivers.items()}
            means_dbm += [gains_db.get(anchor.name, 0) for anchor in anchors]
            gain_db += building_model.sample_drift_db(rng, np.ones(len(positions)), len(anchors))
        readings_per_scan = {"espnow": 2 if site.mode == "ping" else 1, "ble": 3}.get(site.radio, 1)
        fading_std_db = building_model.FADING_STD_DB / readings_per_scan**0.5
        rssi_dbm = rng.normal(np.repeat(means_dbm, scans_per_point, 0) + gain_db, fading_std_db)
        is_lost = rng.random(rssi_dbm.shape) < 2 * self.medium.loss_probability  # the ping or the reply
        rssi_dbm[is_lost | (rssi_dbm < building_model.SENSITIVITY_DBM)] = np.nan
        names = tuple(normalise_anchor_name(anchor.name) for anchor in anchors)
        floors = positions[:, 2].astype(int)
        return Scans(names, rssi_dbm.astype(np.float32), positions * [1, 1, 0], floors, simulated=True)
