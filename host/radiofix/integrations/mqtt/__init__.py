"""MQTT: the broker connection, publishing, Home Assistant discovery, and the bridge between monitors."""
