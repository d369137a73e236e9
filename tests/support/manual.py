"""Reads the code examples in the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    """Return the fenced blocks in `language` of the Markdown file `page`, a path from the repository root."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def read_shell_commands(page):
    """Return the arguments of each line in the shell blocks of `page`."""
    return [shlex.split(line, comments=True) for block in read_code_blocks(page, "sh") for line in block.splitlines()]
