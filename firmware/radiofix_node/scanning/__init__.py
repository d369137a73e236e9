"""RSSI measurement: one scanner for each value of `radio` in site.toml. `scanner_types` has their interface."""
