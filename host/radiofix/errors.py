"""RadiofixError, the only exception that users see, and helpers for its one-line messages."""

import functools
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from radiofix_codegen.errors import RadiofixError

__all__ = ["RadiofixError", "describe_os_error", "format_names", "require_extra", "translate_path_errors"]

MAX_QUOTED_CHARS = 40  # of a user's name or value in a message, so that the message stays one short line


def format_names(names: Sequence[str], max_count: int = 3) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, with "..." if there are more."""
    quoted_names = [repr(str(name)[:MAX_QUOTED_CHARS]) for name in names[:max_count]]
    if len(names) > max_count:
        quoted_names.append("...")
    return ", ".join(quoted_names)


def describe_os_error(error: OSError) -> str:
    """Return `error` as "path: reason", or as its own text if it has no path."""
    return f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error)


def translate_path_errors[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` so that an OSError, or an argument that is not a path, raises RadiofixError."""

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except OSError as error:
            raise RadiofixError(describe_os_error(error)) from error
        except TypeError as error:
            if "os.PathLike" not in str(error):
                raise
            raise RadiofixError(f"{function.__name__} needs a path: {error}") from error

    return wrapper


def require_extra(extra: str, *modules: str) -> None:
    """Raise RadiofixError if one of `modules`, which the optional dependency group `extra` installs, is missing."""
    for module in modules:
        if find_spec(module) is None:
            hint = f"in radiofix's directory, run: pip install '.[{extra}]'"
            raise RadiofixError(f"this needs {module}, from the `{extra}` extra; {hint}")
