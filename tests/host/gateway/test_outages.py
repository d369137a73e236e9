"""Outages, restarts, power cuts and clock steps of every part, with the unmodified firmware on the virtual site."""

import json
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from radiofix.gateway.session import GatewaySession
from radiofix.integrations.mqtt.publisher import Publisher
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix.simulator import scenarios
from radiofix.site import Anchor, Site, Tag, Zone
from support.sites import start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
TAG = 1001
AWAY_S = 20
CORNERS = {"Office": (2, 2, 0), "Store": (22, 12, 0)}
FAULTS = ["monitor stops", "monitor is killed", "gateway", "relays", "tag", "clock back", "clock forward", "tag leaves"]


class MonitoredSite:
    """A site, a monitor that can be stopped, and what that has published."""

    def __init__(self, virtual, port):
        self.virtual = virtual
        self.port = port
        self.stack = ExitStack()
        self.room = "Office"
        self.sniffer = scenarios.FixSniffer(virtual)
        self.published = []
        self.retained = {}
        self.present_s = {}
        self.in_range_since_s = 0.0
        for path in Path().glob("fixes.db*"):
            path.unlink()

    def start(self):
        self.log = self.stack.enter_context(FixLog(Path("fixes.db")))
        self.monitor = Monitor(self.stack.enter_context(GatewaySession(self.virtual.site, self.log, [self.port])))
        client = SimpleNamespace(publish=self.publish, is_connected=lambda: True)
        self.publisher = Publisher(SimpleNamespace(client=client, connection_count=1), self.monitor, 1, "homeassistant")

    def publish(self, topic, payload, **_):
        subtopic = topic.split("/")[-1]
        self.retained[subtopic] = payload
        self.published.append((self.virtual.time(), subtopic, payload))

    def run_monitor(self, duration_s):
        self.monitor.run([self.publisher, self.assert_nothing_stale_is_published], duration_s)

    def assert_nothing_stale_is_published(self, fixes, events):
        now_s = self.virtual.time()
        skew_s = self.virtual.medium.wall_offset_s
        self.present_s[self.room] = now_s
        for _, subtopic, payload in self.published:
            assert subtopic != "fix" or now_s + skew_s - json.loads(payload)["t"] < 12
        self.published.clear()
        zone = json.loads(self.retained.get("state", '{"zone": null}'))["zone"]
        if zone in CORNERS:
            assert now_s - self.present_s[zone] < AWAY_S + 8
        for event in (event for event in events if event.event == "away"):
            assert self.room is None or now_s - self.in_range_since_s < 15, event  # an outage is not absence

    def move_tag(self, room):
        self.in_range_since_s = self.in_range_since_s if self.room else self.virtual.time()
        self.room = room
        self.virtual.boards["tag1"].set_position(CORNERS.get(room, (900, 900, 0)))

    def inject_fault(self, fault, duration_s):
        virtual = self.virtual
        boards = self.virtual.boards
        other_room = "Store" if self.room == "Office" else "Office"
        unpowered_names = {
            "gateway": ["a1"],
            "relays": [name for name in boards if name != "tag1"],
            "tag": ["tag1"],
        }.get(fault, [])
        for name in unpowered_names:
            boards[name].power_off()
        self.move_tag(None if fault in ("tag", "tag leaves") else other_room)
        if fault.startswith("monitor"):
            if fault.endswith("killed"):
                virtual.sleep(1.5)
                connection = self.monitor.session._connections[0]
                for line in connection.poll():
                    self.monitor.session._handle_line(connection, line)
                self.log.roll_back()
            self.stack.close()
            self.retained.clear()
            virtual.sleep(duration_s)
            self.start()
        else:
            virtual.medium.wall_offset_s += {"clock back": -3600, "clock forward": 3600}.get(fault, 0)
            self.run_monitor(duration_s)
        for name in unpowered_names:
            boards[name].power_on()
        self.move_tag(other_room)


@settings(max_examples=4)
@given(
    st.sampled_from(["ping", "beacon"]),
    st.lists(st.tuples(st.sampled_from(FAULTS), st.sampled_from([3, 40, 230])), min_size=2, max_size=3),
)
@example("ping", [("monitor stops", 300), ("clock back", 30), ("relays", 60), ("tag", 40)])
@example("beacon", [("monitor is killed", 230), ("tag leaves", 60), ("clock forward", 3), ("gateway", 40)])
def test_each_fix_is_logged_once_or_accounted_for_and_nothing_old_is_current(mode, faults):
    site = scenarios.create_office_site(5, mode=mode, interval_s=1, still_interval_s=1, away_s=AWAY_S)
    with start_virtual_site(site, CORNERS["Office"]) as (virtual, port):
        monitored = MonitoredSite(virtual, port)
        monitored.start()
        monitored.run_monitor(12)
        for fault, duration_s in faults:
            earlier_keys = set(monitored.sniffer.fix_keys)
            monitored.inject_fault(fault, duration_s)
            outage_keys = sorted(monitored.sniffer.fix_keys - earlier_keys)
            monitored.run_monitor(15 + min(duration_s, 130) / 4)
            logged_keys = [fix.key for fix in monitored.log.read_fixes()]
            assert set(outage_keys[-80:]) <= set(logged_keys), fault
            assert json.loads(monitored.retained["state"])["zone"] == monitored.room
        (lost_counts, restart_counts) = monitored.log.count_losses()
        sent_keys = sorted(monitored.sniffer.fix_keys)
        monitored.stack.close()
    missing = set(sent_keys[:-3]) - set(logged_keys)
    power_cut_count = sum(fault == "tag" for fault, _ in faults)
    assert len(set(logged_keys)) == len(logged_keys)
    assert restart_counts[TAG] == power_cut_count
    assert (
        len(missing) - 3 * power_cut_count <= lost_counts[TAG] <= len(missing) + 3
    )  # a power cut loses the unacknowledged fixes


def test_a_tag_whose_relays_have_failed_is_not_marked_as_away():
    positions = [(-50, 1), (-15, 2), (20, 0), (50, 3), (75, 4), (100, 0), (104, 6), (108, 1)]
    anchors = [Anchor(name=f"a{i}", number=i, x=x, y=y) for i, (x, y) in enumerate(positions, 1)]
    zones = [Zone(name="far end", polygon=[(98, -1), (110, -1), (110, 7), (98, 7)])]
    site = Site(
        txpower_dbm=20,
        anchors=anchors,
        zones=zones,
        tags=[Tag(name="tag", number=TAG)],
        away_s=AWAY_S,
        still_interval_s=2,
    )
    with start_virtual_site(site, (104, 3, 0)) as (virtual, port), scenarios.open_session(virtual, port) as session:
        monitor = Monitor(session)
        events = []
        monitor.run([lambda _, new_events: events.extend(new_events)], 40)
        for name in ("a2", "a3", "a4", "a5"):
            virtual.boards[name].power_off()
        monitor.run([lambda _, new_events: events.extend(new_events)], 120)
        assert [event.event for event in events] == ["enter"]
        assert monitor.site_state.get_tag_rows(virtual.time())[0]["status"] == "stale"
