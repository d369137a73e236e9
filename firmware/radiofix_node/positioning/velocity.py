"""Estimates a velocity from consecutive fixes. The default filter, a random walk, has none in its state."""

from ..viper import const

_TIME_CONSTANT_MS = const(2000)  # shorter follows the position's noise, and longer lags a turn


class VelocityEstimator:
    """An exponential moving average of the change of position, divided by that of the elapsed time."""

    def __init__(self) -> None:
        self._position: "tuple[float, float] | None" = None
        self._sums = (0.0, 0.0, 0.0)  # of x and y in metres, and of the time in seconds

    def update_velocity(
        self, x: "float | None", y: "float | None", status: str, elapsed_ms: int
    ) -> "tuple[float, float] | None":
        """Add a fix, and return (vx, vy) in m/s, or None until a track has two positions.

        A negative `elapsed_ms`, a doubtful fix and one without a position end the track.
        """
        previous = self._position
        position = self._position = None if x is None or y is None or status == "doubtful" else (x, y)
        if not position or not previous or elapsed_ms < 0:
            self._sums = (0.0, 0.0, 0.0)
            return None
        decay = _TIME_CONSTANT_MS / (_TIME_CONSTANT_MS + elapsed_ms)
        x_m = decay * self._sums[0] + position[0] - previous[0]
        y_m = decay * self._sums[1] + position[1] - previous[1]
        time_s = decay * self._sums[2] + elapsed_ms / 1000
        self._sums = (x_m, y_m, time_s)
        return (x_m / time_s, y_m / time_s) if time_s else None
