"""Builds the files that version 0.2.0 flashes, with that version's own code from the repository's history."""

import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile

import platformdirs

from .manual import ROOT

COMMIT = "81f494c"
_CACHE_DIRECTORY = platformdirs.user_cache_path("radiofix") / f"released-{COMMIT}"
_SOURCE_DIRECTORIES = ("firmware", "model", "codegen", "host")
# It uses that version's API, so it can only run there.
_PROGRAM = """
import json, pickle, sys
from radiofix.provision import files
from radiofix.board import load_board
from radiofix.sim import scenes
from radiofix.sim.virtual_site import VirtualSite

anchor_count, tag_count, settings, nodes = json.load(sys.stdin)
site = scenes.office(anchor_count, tag_count, **settings)
with VirtualSite(site, scenes.KEY, calm=True) as virtual:
    model = scenes.surveyed_model(virtual)
result = {}
for name, (role, march) in nodes.items():
    identity = files.identity(site, scenes.KEY, role, site.number_of(name), load_board("esp32c3"))
    contents = files.contents(site, identity, model if role == "tag" else None, march, None)
    result[name] = files.firmware(identity, march) | files.installed(identity, contents)
pickle.dump(result, sys.stdout.buffer)
"""


def build_office_files(anchor_count, tag_count, settings, nodes):
    """Return the files of each node of the demo office, by name. `nodes` maps a name to its role and architecture."""
    request = json.dumps([anchor_count, tag_count, settings, nodes]).encode()
    cache_path = _CACHE_DIRECTORY / hashlib.sha256(_PROGRAM.encode() + request).hexdigest()
    if not cache_path.exists():
        with tempfile.TemporaryDirectory() as directory:
            with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT))) as tar:
                tar.extractall(directory)
            search_path = os.pathsep.join(os.path.join(directory, name) for name in _SOURCE_DIRECTORIES)
            environment = os.environ | {"PYTHONPATH": search_path}
            output = subprocess.check_output([sys.executable, "-c", _PROGRAM], input=request, env=environment)
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(output)
    return pickle.loads(cache_path.read_bytes())
