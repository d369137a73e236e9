"""Home Assistant's Bluetooth scanners as anchors, through the custom integration and its websocket commands."""
