"""ESPresense nodes as a source of RSSI, and the import of a Companion configuration."""
