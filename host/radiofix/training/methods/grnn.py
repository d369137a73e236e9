"""General regression neural network: the mean of the surveyed positions, weighted by a Gaussian kernel on RSSI."""

from radiofix_codegen.model.model_types import InputEncoding

from ..data import FitResult, TrainingData
from ..kernel_regression import INPUT_DB_BY_CODE, fit_kernel_regression

SETTINGS = ("spread_db",)


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Fit a kernel regression with one input for each anchor."""
    return fit_kernel_regression(data, InputEncoding(INPUT_DB_BY_CODE), data.bounds_m, max_bytes)
