"""The hyperparameters that a user can set, where cross-validation would otherwise choose."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import RadiofixError

UnitCount = Annotated[int, Field(ge=1, le=1024)]


class Settings(BaseModel):
    """The settings of one training run. A method chooses those that are None."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    spread_db: float | None = Field(None, ge=0.1, le=1000)  # standard deviation of a Gaussian kernel
    prototypes: int | None = Field(None, ge=1)  # only the scikit-learn regressors take it
    centres: UnitCount | None = None
    layers: tuple[UnitCount, ...] | None = Field(None, min_length=1, max_length=4)
    seed: int = Field(0, ge=0, lt=2**32)
    max_table_bytes: int | None = Field(None, gt=0)

    @staticmethod
    def parse_options(method: str, allowed_names: tuple[str, ...], options: dict[str, Any]) -> Settings:
        """Validate `options`; every method takes `seed`. Raises RadiofixError for an invalid name or value."""
        allowed_names = (*allowed_names, "seed")
        options = {name: value for name, value in options.items() if value is not None}
        if unknown_names := options.keys() - set(allowed_names):
            raise RadiofixError(f"{method} has no setting {min(unknown_names)}; it has {', '.join(allowed_names)}")
        try:
            return Settings(**options)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise RadiofixError(
                f"{first_error['loc'][0]}: {first_error['msg']}, not {first_error['input']!r}"
            ) from error
