"""`init --companion`: each test changes one entry of a small configuration."""

from pathlib import Path

import pytest
import yaml

from radiofix.errors import RadiofixError
from radiofix.integrations.espresense.companion import convert_to_site_toml
from radiofix.site import create_site


def import_site(node="", room="", device="", extra=""):
    Path("config.yaml").write_text(
        f"""
floors:
  - {{id: loft, bounds: [[0, 0, 3], [8, 6, 6]], rooms: }}
  - name: Main Floor
    bounds: [[0, 0, 0], [8, 6, 3]]
    rooms: [{{name: Den, points: [[0, 0], [4, 0], [4, 6], [0, 6]]}}, {room}]
nodes: [{{name: Den, point: [1, 1, 1]}}, {node}]
devices: [{{id: "tile:1", name: Wallet}}, {device}]
{extra}""",
        encoding="utf-8",
    )
    return create_site(Path("home"), convert_to_site_toml(Path("config.yaml")))


@pytest.mark.parametrize("text", ["0755", "1e3", "12:30", "1_000", "no", "0x1f", "2024-01-02", "1.10"])
def test_ids_and_names_stay_as_typed(text):
    site = import_site(
        node=f"{{id: {text}, point: [2, 2, 1]}}",
        room=f"{{name: {text}, points: [[4, 0], [8, 0], [8, 6]]}}",
        device=f"{{id: {text}, name: Fob}}",
    )
    assert (site.anchors[1].name, site.zones[1].name, site.devices[1].id) == (text, text, [text])


@pytest.mark.parametrize(
    ("entry", "expected_warning"),
    [
        ({"node": "{name: Mower, point: [2, 2, 0], stationary: false}"}, "'Mower' is left out: it has `stationary"),
        ({"node": "{name: Spare}"}, "'Spare' is left out: it has no point"),
        ({"room": "{name: Wall, points: [[0, 0], [1, 1], [2, 2]]}"}, "'Wall' is left out: its points enclose no"),
        ({"device": "{name: Blue Band}"}, "'Blue Band' is left out: it has a name and no id"),
        ({"device": "{id: 'tile:?'}"}, "'tile:?' is left out: it is a pattern"),
        ({"device": "{id: guest}", "extra": "exclude_devices: [{id: 'gu*'}]"}, "'guest' is left out: it matches"),
    ],
)
def test_an_unusable_entry_is_left_out_and_named_with_the_cause(entry, expected_warning, caplog):
    site = import_site(**entry)
    assert (len(site.anchors), len(site.zones), len(site.devices)) == (1, 1, 1)
    assert expected_warning in caplog.text


@pytest.mark.parametrize(
    ("fields", "expected_floor"),
    [
        ("point: [2, 2, 1], floors: [LOFT]", 1),
        ("point: [2, 2], floors: [loft]", 1),
        ("point: [2, 2, 4], floors: [garage, Main_Floor]", 0),
        ("point: [2, 2, 4], floors: [garage]", 1),
    ],
)
def test_a_node_is_put_on_the_floor_that_companion_uses(fields, expected_floor):
    anchor = import_site(node=f"{{name: Büro 2, {fields}}}").anchors[1]
    assert (anchor.name, anchor.floor) == ("b_ro_2", expected_floor)


@pytest.mark.parametrize(
    ("points", "expected_areas"),
    [("[[4, 0], [6, 0], [9, 0], [6, 0], [6, 3], [4, 3]]", [6]), ("[[4, 0], [6, 2], [6, 0], [4, 2]]", [1, 1])],
)
def test_an_invalid_outline_is_repaired_and_a_room_without_a_name_gets_its_id(points, expected_areas):
    zones = import_site(room=f"{{id: nook, points: {points}}}").zones[1:]
    assert [(zone.name, zone.shape.area) for zone in zones] == [("nook", area) for area in expected_areas]


def test_devices_of_one_name_are_merged_and_nothing_expires():
    site = import_site(device="{id: 'tile:2', name: wallet}, {id: 'TILE:1'}, {id: band, name: Den}")
    assert {device.name: device.id for device in site.devices} == {
        "Wallet": ["tile:1", "tile:2"],
        "Den device": ["band"],
    }
    assert site.keep_fixes_days is site.keep_visits_days is None


@pytest.mark.parametrize(
    ("node", "expected_location"),
    [("{name: Shed, point: [2, left, 1]}", "nodes['Shed'].point[2]"), (f"{{id: {'n' * 65}, point: [2, 2]}}", "name")],
)
def test_an_error_names_the_configuration_and_the_entry(node, expected_location):
    with pytest.raises(RadiofixError, match=r"^config\.yaml") as raised:
        import_site(node=node)
    assert expected_location in str(raised.value)


@pytest.mark.parametrize(("extra", "expected_cause"), [("map:\n\tflip_x: true", "tabs"), ("map:\xa0x", "no-break")])
def test_a_syntax_error_names_the_invisible_character(extra, expected_cause):
    with pytest.raises(RadiofixError, match=expected_cause):
        import_site(extra=extra)


def test_aliases_that_expand_without_limit_are_rejected():
    nested = [0] * 30
    for _ in range(6):
        nested = [nested] * 30
    with pytest.raises(RadiofixError, match="more than the limit"):
        import_site(extra=yaml.safe_dump({"map": nested}))
