"""Loads, creates and edits site.toml."""

import json
import os
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from ..errors import RadiofixError
from ..io.files import write_atomically
from ..io.text import decode_text
from .document import SiteDocument
from .entries import MAX_NAME_CHARS, RESERVED_ROOM_NAMES, is_reserved_room_name
from .keys import KEY_BYTES, KEY_FILE
from .site import FORMAT_VERSION, SITE_FILE, Site

MAX_SITE_BYTES = 1_000_000
# Before 0.3.0, a file without `txpower_dbm` meant 20 dBm. `flash` now records the value, so a site that lacks the key
# and has one of these files was set up at that power, and its boards and radio map depend on it.
_FORMER_DEFAULT_TXPOWER_DBM = 20
_DEPLOYMENT_FILES = ("boards.json", "fixes.db", "survey.csv", "rooms.csv")
# In place of pydantic's wording. The only pattern in the schema is that of a name.
_REASON_BY_ERROR_TYPE = {
    "extra_forbidden": "no such key",
    "string_pattern_mismatch": "contains a control character, such as a tab or a line break",
}


def describe_validation_error(error: ValidationError) -> str:
    """Return the key and the reason of one error. An unknown key comes first, since a misspelling explains others."""
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in details["loc"]).lstrip(".")
    reason = _REASON_BY_ERROR_TYPE.get(details["type"], details["msg"].removeprefix("Value error, "))
    return f"{key}: {reason}" if key else reason


def _parse_site(text: str, path: Path) -> Site:
    """Validate `text` as the content of the site file `path`. Raises RadiofixError."""
    try:
        data = tomllib.loads(text)
        if isinstance(data.get("format"), int) and data["format"] > FORMAT_VERSION:
            raise RadiofixError(f"{path}: format {data['format']} is newer than this radiofix; upgrade it")
        if any(path.with_name(name).exists() for name in _DEPLOYMENT_FILES):
            data.setdefault("txpower_dbm", _FORMER_DEFAULT_TXPOWER_DBM)
        site = Site.model_validate(data)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RadiofixError(f"{path}: {error}") from error
    except ValidationError as error:
        raise RadiofixError(f"{path}: {describe_validation_error(error)}") from None  # the input may be a secret
    site._path = path
    return site


def _read_site_text(path: Path) -> str:
    if not path.is_file():
        raise RadiofixError(f"{path} does not exist; create a site with `radiofix init DIR`, or name one with --site")
    if path.stat().st_size > MAX_SITE_BYTES:
        raise RadiofixError(f"{path} is larger than the limit of {MAX_SITE_BYTES // 10**6} MB")
    return decode_text(path.read_bytes(), path)


def load_site(path: str | Path) -> Site:
    """Load a site file, or the site.toml in a directory. Raises RadiofixError if it is missing or invalid."""
    path = Path(path) / SITE_FILE if Path(path).is_dir() else Path(path)
    return _parse_site(_read_site_text(path), path)


@contextmanager
def edit_site(site: Site) -> Iterator[SiteDocument]:
    """Yield the file of `site` as a document, then save it atomically and update `site` in place.

    Raises RadiofixError, with the file unchanged, if it is not a valid site before or after the change.
    """
    original_text = _read_site_text(site.path)
    _parse_site(original_text, site.path)
    document = SiteDocument(original_text)
    yield document
    edited_text = document.to_text()
    edited_site = _parse_site(edited_text, site.path)
    if edited_text != original_text:
        write_atomically(site.path, edited_text.encode())
    site.update_from(edited_site)


def record_txpower(site: Site, txpower_dbm: float) -> None:
    """Write `txpower_dbm` into the site's file unless it has that key, so that the value depends on no default."""
    if site.is_stored and "txpower_dbm" not in tomllib.loads(_read_site_text(site.path)):
        with edit_site(site) as document:
            document["txpower_dbm"] = txpower_dbm


def check_new_name(name: str) -> None:
    """Raise RadiofixError if `name` is blank. The schema accepts such a name, since a stored site may have one."""
    if not any(character.isprintable() and not character.isspace() for character in name):
        raise RadiofixError(f"the name {name!r} is blank; it needs at least one visible character")


def check_new_room_name(name: str) -> None:
    """Raise RadiofixError if `name` is blank or reserved. The schema accepts both, since a stored site may have one."""
    check_new_name(name)
    if is_reserved_room_name(name):
        raise RadiofixError(
            f"the room name {name!r} is reserved for a tag's state; use none of: {', '.join(RESERVED_ROOM_NAMES)}"
        )


def add_tag(site: Site, name: str) -> int:
    """Add a tag to the site's file and return its number. Raises RadiofixError if `name` is invalid or in use."""
    check_new_name(name)
    number = site.next_tag_number
    with edit_site(site) as document:
        document.append_entry("tags", {"name": name, "number": number})
    return number


def create_site(directory: Path, text: str | None = None) -> Site:
    """Write a site file from `text` or the template, a new key and a .gitignore, and return the site.

    The site is named after `directory`. Raises RadiofixError if that has a site already, or if `text` is invalid.
    """
    site_path = directory / SITE_FILE
    key_path = directory / KEY_FILE
    for path in (site_path, key_path):
        if path.exists():
            raise RadiofixError(f"{path} exists already; a new key would disconnect every flashed board")
    name = "".join(filter(str.isprintable, directory.resolve().name))[:MAX_NAME_CHARS] or "site"
    text = text or Path(__file__).with_name("template.toml").read_text(encoding="utf-8")
    text = text.replace('"site"', json.dumps(name, ensure_ascii=False), 1)
    _parse_site(text, site_path)
    directory.mkdir(parents=True, exist_ok=True)
    with open(key_path, "x", encoding="ascii", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(secrets.token_hex(KEY_BYTES) + "\n")
    with (directory / ".gitignore").open("a", encoding="utf-8") as file:
        file.write(f"\n{KEY_FILE}\nfixes.db*\nqueue-backup/\nsim/\n")
    write_atomically(site_path, text.encode())
    return load_site(directory)
