"""The state that all roles of a node share, and how it survives deep sleep and resets."""
