"""A site of 200 anchors, 40 bays and 1,000 tags with synthetic fixes, for the tests of its displays."""

import numpy as np

from radiofix.site import Anchor, Site, Tag, Zone

from .fixes import make_fix

TAG_COUNT = 1000
STALE_TAG_NAMES = ["pallet 70", "pallet 700"]


def create_large_site():
    anchors = [Anchor(name=f"a{i + 1}", number=i + 1, x=i % 20 * 10 + 5, y=i // 20 * 10 + 4) for i in range(200)]
    corners_m = np.array([(0, 0), (20, 0), (20, 25), (0, 25)])
    zones = [
        Zone(name=f"Bay {i + 1}", polygon=(corners_m + np.array([i % 10 * 20, i // 10 * 25])).tolist())
        for i in range(40)
    ]
    tags = [Tag(name=f"pallet {i}", number=1001 + i) for i in range(TAG_COUNT)]
    return Site(name="Warehouse", anchors=anchors, zones=zones, tags=tags)


def make_large_site_fixes(site, time_s):
    """Return one fix for each tag, with 25 tags in each bay. Those of STALE_TAG_NAMES are 30 s older."""
    offsets_m = np.random.default_rng(0).uniform(2, 18, (TAG_COUNT, 2)).round(2)
    fixes = []
    for index, tag in enumerate(site.tags):
        x, y = (site.zones[index % len(site.zones)].polygon[0] + offsets_m[index]).tolist()
        fixes.append(make_fix(time_s - 30 * (tag.name in STALE_TAG_NAMES), x, y, tag.name, node=tag.number))
    return fixes
