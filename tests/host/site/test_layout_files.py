"""`radiofix layout import` and `export`."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import radiofix
from radiofix.site import load_site
from radiofix.site.exchange.geojson_format import Origin
from support.commands import get_error_message, run_command
from support.manual import read_code_blocks
from support.sites import make_site

SQUARE = [[0, 0], [4, 0], [4, 3], [0, 3], [0, 0]]
MORE_ENTRIES = """
[[anchors]]
name = "=1+1, \\"Küche\\""
number = 9
floor = 1
height_m = 6.5
relay = true

[[zones]]
name = "007"
open = true
polygon = [[20, 0], [20, 5.25], [25, 5]]

[[zones]]
name = "007"
floor = 1
polygon = [[0, 0], [5, 0], [5, 5]]

[[walls]]
points = [[1, 1], [1, 9], [3, 9]]
attenuation_db = 12

[[racks]]
name = "R1"
polygon = [[2, 2], [3, 2], [3, 7], [2, 7]]
"""


def describe_layout(site):
    areas = [
        entry.model_dump(exclude={"polygon", "points"}) | {"shape": entry.shape.normalize().wkt}
        for entry in (*site.zones, *site.walls, *site.racks)
    ]
    return [anchor.model_dump() for anchor in site.anchors], areas


def import_text(name, text, *options):
    Path(name).write_text(text)
    return run_command("layout", "import", name, *options)


def format_features(*features):
    items = [
        {"type": "Feature", "properties": properties, "geometry": {"type": kind, "coordinates": coordinates}}
        for kind, coordinates, properties in features
    ]
    return json.dumps({"type": "FeatureCollection", "features": items})


@pytest.mark.parametrize("arguments", [["a.csv"], ["a.geojson"], ["a.geojson", "--origin", "-122.4,37.8"]], ids=str)
def test_a_layout_survives_export_and_import(arguments):
    make_site()
    text = Path("site.toml").read_text() + MORE_ENTRIES
    Path("site.toml").write_text(text)
    run_command("layout", "export", *arguments)
    assert "changed" not in run_command("layout", "import", *arguments, "--replace").replace("unchanged", "")
    assert Path("site.toml").read_text() == text
    run_command("init", "copy")
    run_command("layout", "import", *arguments, "--site", "copy")
    assert describe_layout(load_site("copy")) == describe_layout(load_site("."))
    assert ",=1" not in Path(arguments[0]).read_text().replace('"', "")


def test_anchors_are_updated_numbered_and_replaced_with_a_backup():
    original = make_site()
    original_text = Path("site.toml").read_text()
    last_number = max(original.numbered_anchors)
    output = import_text("a.csv", "Anchor;X (cm);Y (cm);Height;Floor\nDESK;150;50;2,5;Ground floor\nnew;;;;1\n")
    assert output == "anchors: 1 changed, 1 added\n"
    site = load_site(".")
    assert site.anchors[0].model_dump() == original.anchors[0].model_dump() | {"x": 1.5, "height_m": 2.5}
    assert (site.anchors[-1].number, site.anchors[-1].floor, site.anchors[-1].has_position) == (
        last_number + 1,
        1,
        False,
    )
    assert Path("site.before-import.toml").read_text() == original_text
    assert "# One entry for each mains-powered board" in Path("site.toml").read_text()

    import_text("a.csv", "name,number,x,y\nfirst,1,0,0\nother,40,3,4\n", "--replace")
    site = load_site(".")
    assert site.numbered_anchors == {1: "first", 40: "other"}
    assert sorted(site.retired) == list(range(2, last_number + 2))
    assert site.zones == original.zones
    run_command("layout", "export", "out.csv", "--kind", "anchor")
    assert radiofix.read_anchors("out.csv").xy_m.tolist() == [[0, 0], [3, 4]]


def test_zones_are_read_from_corner_rows_multipolygons_and_the_manuals_example():
    make_site()
    import_text("a.csv", "zone,x,y\nA,0,0\nA,4,0\nA,4,3\nB,4,0\nB,9,0\nB,9,3\nB,4,3\n", "--replace")
    assert [(zone.name, zone.shape.area) for zone in load_site(".").zones] == [("A", 6), ("B", 15)]
    shifted = [[x + 10, y, 99] for x, y in SQUARE]
    import_text(
        "a.json", format_features(("MultiPolygon", [[SQUARE], [shifted]], {"Name": "a", "fid": 1, "relay": None}))
    )
    import_text("a.csv", read_code_blocks("docs/layout-files.md", "csv")[0])
    site = load_site(".")
    assert [(zone.name, zone.shape.area, zone.open) for zone in site.zones] == [
        ("a", 12, False),
        ("B", 15, False),
        ("a", 12, False),
        ("Bay 1", 500, True),
    ]
    assert (site.racks[0].shape.area, site.anchors[-1].height_m) == (38, 6)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "name,x,y\na,1,2\nA,3,4\n", "line 3: the anchor 'A' is repeated"),
        ("a.csv", "name,x,y\na,1,2\nb,1,\n", "line 3"),
        ("a.csv", "name,x,y,number\ndesk,1,2,7\n", "a number cannot change"),
        ("a.csv", "name,x,y,number\nnew,1,2,1\n", "number 1 is used twice"),
        ("a.csv", "name,x,y,height\nnew,1,2,250\n", "line 2: height_m"),
        ("a.csv", "x,y\n1,2\n", "line 2: name"),
        ("a.csv", "zone,x,y\nA,0,0\nA,1,1\n", "three corners"),
        ("a.csv", "zone,x,y\nA,0,0\nA,4,4\nA,4,0\nA,0,4\n", "crosses itself"),
        ("a.csv", "name,wkt\nA,POLYGON 0 0\n", "no geometry"),
        ("a.csv", "name,kind,wkt\nA,shelf,POINT (1 1)\n", "the kind is 'shelf'"),
        ("a.csv", "name,kind,wkt\nA,zone,POINT (1 1)\n", "must be a Polygon"),
        ("a.geojson", format_features(("Polygon", [SQUARE], {"name": "Away"})), "reserved"),
        ("a.geojson", format_features(("Polygon", [SQUARE, [[1, 1], [2, 1], [2, 2], [1, 1]]], {"name": "A"})), "hole"),
        ("a.geojson", format_features(("Polygon", [SQUARE[:3]], {"name": "A"})), "feature 1: the geometry is invalid"),
        ("a.geojson", format_features(("Point", [13.40512, 52.52003], {"name": "a"})), "--origin 13.405120,52.520030"),
        ("a.geojson", format_features(("Point", [391e3, 58e5], {"name": "a"})), "limit"),
        ("a.geojson", '{"features": [3]}', "feature 1"),
        ("a.geojson", "[" * 100_000, "not JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_an_invalid_file_names_its_cause_and_changes_nothing(name, text, expected):
    make_site()
    site_text = Path("site.toml").read_text()
    Path(name).write_text(text)
    assert expected in get_error_message("layout", "import", name)
    assert Path("site.toml").read_text() == site_text


def test_export_replaces_only_its_own_files():
    make_site()
    Path("survey.csv").write_text("x,y,desk\n")
    assert "is not a layout" in get_error_message("layout", "export", "survey.csv")
    assert "suffix" in get_error_message("layout", "export", "site.toml")
    assert "has no rack" in get_error_message("layout", "export", "a.csv", "--kind", "rack")
    assert run_command("layout", "export", "a.csv") == run_command("layout", "export", "a.csv")


def test_degrees_have_their_published_lengths():
    assert Origin(0, 0).metres_per_degree == pytest.approx([111_320, 110_574], abs=1)
    assert Origin(10, 60).metres_per_degree == pytest.approx([55_800, 111_412], abs=1)


@settings(max_examples=50)
@given(st.floats(-179, 179), st.floats(-85, 85), st.floats(-2000, 2000), st.floats(-2000, 2000))
def test_the_projection_keeps_a_tenth_of_a_millimetre(longitude, latitude, x_m, y_m):
    origin = Origin(longitude, latitude)
    assert origin.to_metres(origin.to_degrees([x_m, y_m])) == pytest.approx([x_m, y_m], abs=1e-4)


def test_importing_the_backup_explains_how_to_restore_it():
    backup_path = Path("site.before-import.toml")
    backup_path.write_bytes(make_site().path.read_bytes())
    assert "To restore it, copy it over" in get_error_message("layout", "import", backup_path)
