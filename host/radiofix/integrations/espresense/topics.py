"""How ESPresense writes the names of nodes in its MQTT topics."""

import re
import unicodedata

SIMULATED_URL_PREFIX = "mqtt://simulated@"  # of the broker of `radiofix sim --espresense`


def to_node_slug(name: str) -> str:
    """Return the topic level under which an ESPresense node called `name` publishes.

    The firmware replaces each run of bytes other than ASCII letters, digits and `_`, so "Küche" gives `k_che`.
    """
    return re.sub(r"[^A-Za-z0-9_]+", "_", unicodedata.normalize("NFC", name)).strip("_").lower()
