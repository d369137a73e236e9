"""Merges imported entries into site.toml, so that only the lines of the entries that differ change."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.positioning.anchor_ids import is_hex_id
from radiofix_node.protocol.messages import MAX_ANCHOR

from ...errors import RadiofixError
from ..document import SiteDocument
from ..entries import Anchor
from ..operations import retire_entry
from ..site import Site
from .features import ENTRY_TYPES, Feature, LayoutEntry, to_entries


def _get_identity(entry: LayoutEntry) -> Hashable:
    """Return what matches an imported entry to one of the site: its name, or else its floor and shape."""
    if isinstance(entry, Anchor):
        return normalise_anchor_name(entry.name)
    return entry.name.casefold() if entry.name else (entry.floor, entry.shape.normalize().wkb)


def _to_table(entry: LayoutEntry, exclude_defaults: bool) -> dict[str, Any]:
    """Return the keys that the imported file set, as TOML values, with the name first."""
    fields = entry.model_dump(mode="json", exclude_unset=True, exclude_defaults=exclude_defaults)
    return dict(sorted(fields.items(), key=lambda item: item[0] != "name"))


def _find_changes(existing: LayoutEntry, imported: LayoutEntry) -> dict[str, Any]:
    """Return the keys of `imported` whose values differ. An anchor keeps the spelling of its name."""
    current = existing.model_dump(mode="json")
    changes = {key: value for key, value in _to_table(imported, False).items() if value != current[key]}
    if isinstance(existing, Anchor) or isinstance(imported, Anchor):
        changes.pop("name", None)
        if "number" in changes:
            raise RadiofixError(
                f"the anchor {existing.name!r} has the number {current['number']}, and the file gives it "
                f"{changes['number']}; a number cannot change, so retire the anchor first"
            )
    elif existing.shape.equals(imported.shape):  # the same corners in another order
        changes = {key: value for key, value in changes.items() if key not in ("polygon", "points")}
    return changes


def _number_new_anchors(site: Site, anchors: Sequence[Anchor]) -> None:
    """Number the new `anchors` as the editor does, unless the file numbers any, or they are third-party devices."""
    if not site.numbered_anchors or any(anchor.number for anchor in anchors):
        return
    last_number = max(number for number in (*site.numbered_anchors, *site.retired) if number <= MAX_ANCHOR)
    for anchor in anchors:
        name = normalise_anchor_name(anchor.name)
        if name not in site.anchor_names and not is_hex_id(name):
            last_number += 1
            if last_number > MAX_ANCHOR:
                raise RadiofixError(f"{anchor.name!r} would get a number above {MAX_ANCHOR}; add a column `number`")
            anchor.number = last_number


def _merge_kind(site: Site, document: SiteDocument, kind: str, imported: Sequence[Any], replace: bool) -> Counter[str]:
    """Merge the entries of one kind, and return how many were added, changed, unchanged and removed."""
    key = f"{kind}s"
    existing: list[Any] = getattr(site, key)
    indices_by_identity = defaultdict[Hashable, list[int]](list)
    for index, entry in enumerate(existing):
        indices_by_identity[_get_identity(entry)].append(index)
    entries_by_identity = defaultdict[Hashable, list[LayoutEntry]](list)  # a zone may have several polygons
    for entry in imported:
        entries_by_identity[_get_identity(entry)].append(entry)
    tables = document.get(key, ())
    counts = Counter[str]()
    removed_indices = []
    for identity, entries in entries_by_identity.items():
        for index, entry in zip_longest(indices_by_identity.pop(identity, []), entries):
            if entry is None:
                removed_indices.append(index)
            elif index is None:
                document.append_entry(key, _to_table(entry, exclude_defaults=True))
                counts["added"] += 1
            else:
                changes = _find_changes(existing[index], entry)
                tables[index].update(changes)
                counts["changed" if changes else "unchanged"] += 1
    if replace:
        removed_indices += [index for indices in indices_by_identity.values() for index in indices]
    imported_numbers = {entry.number for entry in imported if kind == "anchor"}
    for index in sorted(removed_indices, reverse=True):
        if kind == "anchor" and existing[index].number not in imported_numbers:
            retire_entry(document, key, index)
        else:  # an anchor whose number the file gives to another name is renamed
            document.remove_entry(key, index)
        counts["removed"] += 1
    return counts


def merge_features(
    site: Site, document: SiteDocument, features: Iterable[Feature], replace: bool
) -> dict[str, Counter[str]]:
    """Add or update the entries of `features` in the `document` of `site`, and return the counts of each kind.

    With `replace`, the other entries of the kinds that occur are removed. Raises RadiofixError for an invalid feature.
    """
    entries: dict[str, list[Any]] = {kind: [] for kind in ENTRY_TYPES}
    anchor_names = set()
    for feature in features:
        for kind, entry in to_entries(feature):
            if kind == "anchor":
                if _get_identity(entry) in anchor_names:
                    feature.reject(f"the anchor {entry.name!r} is repeated; for corners, name the column `zone`")
                anchor_names.add(_get_identity(entry))
            entries[kind].append(entry)
    _number_new_anchors(site, entries["anchor"])
    return {kind: _merge_kind(site, document, kind, entries[kind], replace) for kind in entries if entries[kind]}
