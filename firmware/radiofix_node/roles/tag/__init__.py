"""The tag: its fix loop, sleep scheduler, saved state, flash backlog and user API."""
