"""The states of a node in `radiofix status`. The command line imports them at start, so this imports nothing."""

# The most urgent comes first. A node whose state is `ok` may still have a problem.
NODE_STATES = ("dead", "unheard", "silent", "moved?", "changed", "unlisted", "unknown", "ok")
