"""Connections to other systems: MQTT, Home Assistant, ESPresense, and third-party BLE devices."""
