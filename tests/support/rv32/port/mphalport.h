// MicroPython requires this header of each port.

void mp_hal_set_interrupt_char(int character);
