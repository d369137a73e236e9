"""Hardware abstraction: the only modules that import a board's own. Clock, power, radio, storage and peripherals."""
