"""MicroPython built for RV32IMC, which runs a virtual board's firmware as an ESP32-C3's machine code."""
