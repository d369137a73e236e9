"""A fake esptool process. The real esptool parses the arguments, and board.json describes the attached board."""

import json
import sys
from pathlib import Path

import esptool

board = json.loads(Path("board.json").read_text())
esptool.cli._esp = None  # as invoking the group does
main_context = esptool.cli.make_context("esptool", sys.argv[1:])
command = next(argument for argument in sys.argv if argument in ("flash-id", "read-flash", "write-flash"))
main_context.obj = dict(main_context.params)
command_context = esptool.cli.get_command(main_context, command).make_context(
    command, sys.argv[sys.argv.index(command) + 1 :], parent=main_context
)
call = {"command": command, "chip": main_context.params["chip"], "after": main_context.params["after"]}
if "fails" in board:
    sys.exit(f"A fatal error occurred: {board['fails']}")
print(f"Connected to {board['chip']} on {main_context.params['port']}:\nDetected flash size: {board['size']}")
if command == "read-flash":
    Path(command_context.params["output"]).write_bytes(bytes([0xFF * board["blank"]]) * 32)
if command == "write-flash":
    ((address, file),) = command_context.params["addr_filename"]
    call |= {"address": address, "erase_all": command_context.params["erase_all"], "bytes": len(file.read())}
with open("calls", "a") as file:
    print(json.dumps(call), file=file)
