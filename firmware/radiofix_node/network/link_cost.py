"""The routing cost of one radio link. The build inlines it, so no node loads this module."""

from ..protocol import messages
from ..viper import inline


@inline
def compute_link_cost(rssi_dbm: int) -> int:
    """Return a link's routing cost. It rises steeply near the sensitivity limit, where two strong hops lose less."""
    return messages.MIN_LINK_COST if rssi_dbm > -82 else 3 if rssi_dbm > -86 else 6 if rssi_dbm > -90 else 12
