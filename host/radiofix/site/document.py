"""Edits the text of site.toml so that only the lines of the edited entry change.

tomlkit counts the comments above a table as part of the table before it, and groups tables of the same name.
So the text is split into tables and the gaps between them here, and tomlkit edits one table at a time.
"""

import re
import tomllib
from dataclasses import dataclass
from typing import Any

lazy import tomlkit

# The arrays of tables in the template's order, each with the words by which a comment introduces its section.
_SECTION_KEYWORDS = {
    "floors": r"floors?",
    "anchors": r"anchors?|boards?",
    "zones": r"zones?|rooms?",
    "walls": r"walls?",
    "racks": r"racks?",
    "tags": r"tags?",
    "devices": r"devices?",
}
_TABLE_START = re.compile(r"(?m)^(?=[ \t]*\[)")
_COMMENT_PARAGRAPH = re.compile(r"(?m)(?:^[ \t]*#.*\n)+")


@dataclass
class _Block:
    """The top-level keys or one table, and the comments and blank lines that follow it."""

    key: str | None  # the name of the table; None for the top-level keys
    content: Any  # a tomlkit document
    gap: str


def _parse_block(text: str, is_top_level: bool) -> _Block:
    lines = re.findall(r".*\n", text)
    line_count = len(lines)
    while line_count and lines[line_count - 1].lstrip()[:1] in ("", "#"):
        line_count -= 1
    while not _is_valid_toml("".join(lines[:line_count])):  # the last line of a multi-line string begins with "#"
        line_count += 1
    content = tomlkit.parse("".join(lines[:line_count]))
    return _Block(None if is_top_level else next(iter(content)), content, "".join(lines[line_count:]))


def _is_valid_toml(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def _find_insertion_offset(gap: str) -> int:
    """Return the offset in `gap` after the comments that belong to the preceding table, such as commented-out keys."""
    paragraph = _COMMENT_PARAGRAPH.match(gap)
    return paragraph.end() if paragraph and paragraph.end() < len(gap) else 0


class SiteDocument:
    """The text of a valid site file.

    `document[key]` is a top-level value or, for an array of tables, a tuple of its entries. Entries are mutable
    mappings. Add and remove them with `append_entry` and `remove_entry`.
    """

    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._blocks: list[_Block] = []
        pending_text = ""
        for part in _TABLE_START.split(text.replace("\r\n", "\n").removesuffix("\n") + "\n"):
            pending_text += part
            if _is_valid_toml(pending_text):  # otherwise the next "[" is inside a multi-line array or string
                self._blocks.append(_parse_block(pending_text, is_top_level=not self._blocks))
                pending_text = ""
        self._top_level = self._blocks[0].content

    def __contains__(self, key: str) -> bool:
        return key in self._top_level or bool(self._find_blocks(key))

    def __getitem__(self, key: str) -> Any:
        if indices := self._find_blocks(key):
            return tuple(self._blocks[index].content[key][0] for index in indices)
        return self._top_level[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._top_level[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        """Return `self[key]`, or `default` if the file has no such key."""
        return self[key] if key in self else default

    def append_entry(self, key: str, entry: dict[str, Any]) -> None:
        """Add `entry` after the last entry of the array `key`, or as a `[[key]]` table in that array's section."""
        if self._top_level.get(key):  # the file has its entries in an inline array
            inline_table = tomlkit.inline_table()
            inline_table.update(entry)
            self._top_level[key].append(inline_table)
            return
        self._top_level.pop(key, None)
        index, offset, is_under_heading = self._find_insertion_point(key)
        previous = self._blocks[index]
        gap_before, gap_after = previous.gap[:offset], previous.gap[offset:]
        needs_blank_line = not is_under_heading and not _ends_with_blank_line(gap_before)
        previous.gap = gap_before + "\n" * needs_blank_line
        has_text_after = bool(gap_after) or index + 1 < len(self._blocks)
        if has_text_after and not gap_after.startswith("\n"):
            gap_after = "\n" + gap_after
        content = tomlkit.parse(f"[[{key}]]\n{tomlkit.dumps(entry)}")
        self._blocks.insert(index + 1, _Block(key, content, gap_after))

    def remove_entry(self, key: str, index: int) -> None:
        """Remove the entry at `index` of the array `key`. The comments above and below it stay."""
        if key in self._top_level:
            del self._top_level[key][index]
            return
        block_index = self._find_blocks(key)[index]
        previous, removed = self._blocks[block_index - 1], self._blocks.pop(block_index)
        is_end_of_file = not removed.gap and block_index == len(self._blocks)
        if _ends_with_blank_line(previous.gap) and (removed.gap.startswith("\n") or is_end_of_file):
            previous.gap = previous.gap.removesuffix("\n")
        previous.gap += removed.gap

    def to_text(self) -> str:
        """Return the file's text, with the line endings that it had."""
        return "".join(block.content.as_string() + block.gap for block in self._blocks).replace("\n", self._newline)

    def _find_blocks(self, key: str) -> list[int]:
        return [index for index, block in enumerate(self._blocks) if block.key == key]

    def _find_insertion_point(self, key: str) -> tuple[int, int, bool]:
        """Return where a new `[[key]]` table goes.

        That is the index of the preceding block, the offset in its gap, and whether a comment that introduces the
        section ends there.
        """
        section_keys = list(_SECTION_KEYWORDS)
        earlier_keys = [None, *section_keys[: section_keys.index(key)]]
        earlier_indices = [index for index, block in enumerate(self._blocks) if block.key in earlier_keys]
        array_indices = self._find_blocks(key)
        index = (array_indices or earlier_indices)[-1]
        gap, is_last_block = self._blocks[index].gap, index == len(self._blocks) - 1
        offset = _find_insertion_offset(gap + "\n" * is_last_block)
        if array_indices:
            return index, offset, False
        for paragraph in _COMMENT_PARAGRAPH.finditer(gap, offset):
            describes_next_table = paragraph.end() == len(gap) and not is_last_block
            if not describes_next_table and re.search(rf"(?i)\b({_SECTION_KEYWORDS[key]})\b", paragraph[0]):
                return index, paragraph.end(), True
        return index, len(gap) if is_last_block else offset, False


def _ends_with_blank_line(gap: str) -> bool:
    return gap == "\n" or gap.endswith("\n\n")
