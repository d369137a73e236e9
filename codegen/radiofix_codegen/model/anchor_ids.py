"""Converts anchor names to their normal form, and to the ids that a node stores."""

import unicodedata
from functools import lru_cache

from radiofix_node.positioning import anchor_ids


@lru_cache(maxsize=8192)
def normalise_anchor_name(name: str) -> str:
    """Return the name in Unicode NFC and lower case, without separators if it is a hexadecimal id."""
    return anchor_ids.normalize_name(unicodedata.normalize("NFC", name))


def encode_anchor_id(name: str) -> bytes:
    """Return the id under which a model table stores the anchor."""
    return anchor_ids.encode_anchor_id(normalise_anchor_name(name))
