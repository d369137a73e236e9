"""Indices into the lists and tuples that MicroPython's drivers return. The build folds them, so no node loads this."""

# The list that `ESPNow.recvinto` fills. The sender's address and the payload come first.
RX_RSSI = 2
RX_TICKS = 3  # the arrival time in ms, as a 32-bit count that is not reduced to the tick period
# An access point from `WLAN.scan`.
WIFI_BSSID = 1
WIFI_RSSI = 3
