"""Third-party BLE devices, such as phones and beacons, which the host locates with the tag's tracker."""
