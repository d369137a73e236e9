"""Site files, virtual sites and radio interference, for tests and benchmarks."""

import random
import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from radiofix.simulator import building_model, scenarios
from radiofix.simulator.medium import Transceiver, Transmission
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import add_tag, create_site, load_site

_models = {}


def get_cached_model(virtual):
    """Return a model of the virtual site, trained once for each layout and radio configuration."""
    site = virtual.site
    key = (
        virtual.medium.is_static,
        site.radio,
        site.mode,
        site.txpower_dbm,
        site.model_dump_json(include={"anchors", "zones"}),
    )
    if key not in _models:
        _models[key] = scenarios.train_site_model(virtual)
    return _models[key]


@contextmanager
def start_virtual_site(
    site, position=None, board="esp32c3", key=scenarios.KEY, with_model=True, is_static=True, **config
):
    """Yield the virtual site and its gateway's port. Its tags are at `position`, or else on random trajectories."""
    with VirtualSite(site, key, board=board, is_static=is_static) as virtual:
        port = virtual.add_anchors(**config)
        model = get_cached_model(virtual) if with_model else None
        for tag in site.tags:
            virtual.add_node(
                tag.name, "tag", position or building_model.generate_trajectory(site, tag.number), model, **config
            )
        yield virtual, port


def make_site(tags=("tag1",), **settings):
    """Create a site in the working directory, as `init` does, with `tags` and `settings`."""
    site = create_site(Path())
    for name in tags:
        add_tag(site, name)
    return change_site(**settings)


def change_site(**settings):
    """Write the top-level `settings` to site.toml, and return the reloaded site."""
    text = Path("site.toml").read_text()
    for key, value in settings.items():
        text = f"{key} = {value!r}\n" + re.sub(rf"(?m)^{key} = .*\n", "", text, count=1)
    Path("site.toml").write_text(text)
    return load_site(".")


@cache
def _get_noise_bytes():
    return random.Random(0).randbytes(4000)


def start_interference(virtual, period_us, site_id, sender_count):
    """Send random frames of all sizes, every `period_us` on average. Half of them start with `site_id`."""
    interferer = Transceiver(virtual.medium, (*virtual.site.anchors[0].position[:2], 0))
    rng = random.Random(0)

    def send_frame():
        offset = rng.randrange(2000)
        size = rng.choice([0, 1, 24, 40, 250, 1470])
        interferer.mac = rng.randrange(sender_count).to_bytes(6)
        data = rng.choice([b"", site_id]) + _get_noise_bytes()[offset : offset + size]
        virtual.medium.send(Transmission(interferer, data[:1470], virtual.site.channel))
        virtual.medium.schedule_at(virtual.medium.now_us + rng.randrange(2 * period_us), send_frame)

    send_frame()
