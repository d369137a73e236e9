"""Runs fuzz_parsers.py against the compiled firmware."""

from pathlib import Path

from radiofix_codegen.firmware.build import build_modules
from radiofix_codegen.generate import generate_program
from radiofix_codegen.runners import micropython
from support.buildings import get_trained_model


def test_no_parser_crashes_or_misses_the_next_valid_input(real_micropython):
    files = {"model.bin": generate_program(get_trained_model("flat", "trilateration")).table}
    modules = build_modules(
        ["scanning.advertisements", "network.radio_link", "network.serial_link", "positioning.model_table"],
        micropython.query_architecture(),
    )
    files |= {f"radiofix_node/{path}": code for path, code in modules.items()}
    assert int(micropython.run_script(Path(__file__).with_name("fuzz_parsers.py"), files, "byte_count")) >= 1_000_000
