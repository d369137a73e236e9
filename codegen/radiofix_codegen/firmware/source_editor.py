"""Replace parts of a source text while every line keeps its number, so that a node's tracebacks match the source."""

import ast
from itertools import accumulate

type PositionedNode = ast.stmt | ast.expr | ast.arg


class SourceEditor:
    """Collects replacements in `text`. A replacement that lies within another one is ignored."""

    def __init__(self, text: str) -> None:
        self._data = text.encode()  # the parser counts columns in bytes
        self._line_offsets = [0, *accumulate(len(line) for line in self._data.splitlines(keepends=True))]
        self._replacements: list[tuple[int, int, str]] = []

    def replace_node(self, node: PositionedNode, text: str) -> None:
        """Replace the source of `node` by `text`, which has no more lines than that source."""
        self._replacements.append((self._get_start(node), self._get_end(node), text))

    def replace_expression(self, node: ast.expr, text: str) -> None:
        """Replace the source of `node` by the one-line expression `text`, in parentheses that span the same lines."""
        line_breaks = "\n" * self._data.count(b"\n", self._get_start(node), self._get_end(node))
        self.replace_node(node, f"({text}{line_breaks})")

    def replace_prefix(self, node: PositionedNode, length: int, text: str) -> None:
        """Replace the first `length` bytes of the source of `node` by `text`."""
        self._replacements.append((self._get_start(node), self._get_start(node) + length, text))

    def render(self) -> str:
        """Return the text with all replacements applied."""
        pieces = []
        position = 0
        for start, end, text in sorted(self._replacements, key=lambda span: (span[0], -span[1])):
            if start >= position:
                missing_line_count = self._data.count(b"\n", start, end) - text.count("\n")
                pieces += [self._data[position:start], text.encode(), b"\n" * missing_line_count]
                position = end
        return b"".join([*pieces, self._data[position:]]).decode()

    def _get_start(self, node: PositionedNode) -> int:
        return self._line_offsets[node.lineno - 1] + node.col_offset

    def _get_end(self, node: PositionedNode) -> int:
        assert node.end_lineno is not None and node.end_col_offset is not None  # as in every parsed tree
        return self._line_offsets[node.end_lineno - 1] + node.end_col_offset
