"""The names that the integration's modules share."""

DOMAIN = "radiofix"
CONF_DEVICES = "devices"  # the option that maps each chosen device's key to its name when it was chosen
PROTOCOL_VERSION = 1
