"""From a scan to a position and a zone: the model table, the kernel's buffers and the zone filter."""
