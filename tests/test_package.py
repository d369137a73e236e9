import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from radiofix import save_model
from support.buildings import get_trained_model
from support.commands import require_program
from support.manual import ROOT


def test_help_imports_no_heavy_library():
    script = "import sys, radiofix.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pandas", "rich", "pydantic"} & set(loaded)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_its_firmware_boards_and_pages(source, real_micropython):
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    pip, options = [sys.executable, "-m", "pip"], ["-q", "--no-deps", "--no-build-isolation", "--no-index"]
    if source == "git":
        git = [
            require_program("git", "git"),
            "-C",
            "clone",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
        ]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *command], check=True)
        package = f"git+{Path('clone').resolve().as_uri()}"
    else:
        subprocess.run([*pip, "wheel", *options, "./clone"], check=True)
        (package,) = Path().glob("*.whl")
    subprocess.run([*pip, "install", *options, "--target", "installed", package], check=True)
    shutil.rmtree("clone")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path("installed").resolve())}
        return subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.PIPE).stdout

    assert b"installed" in python("-c", "import radiofix.site.boards as b; print(b.BOARD_DIRECTORY)")
    assert json.loads(python("installed/bin/radiofix", "demo", "--duration", "5", "--json"))["fixes_logged"]
    save_model(get_trained_model(), "m.model")
    assert b"kernel.mpy" in python("installed/bin/radiofix", "export", "m.model", "--board", "esp32s3", "-o", "out")
    assert Path("installed/radiofix/web/static/index.html").exists()
