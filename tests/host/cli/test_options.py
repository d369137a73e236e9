"""The default address of the commands that serve a page."""

import socket

import click
import pytest
from click.testing import CliRunner

from radiofix.cli import options


@pytest.mark.parametrize(
    ("decorator", "arguments", "uses_free_port"),
    [
        (options.listen_option, [], True),
        (options.web_options, ["--web"], True),
        (options.fixed_port_web_options, ["--web"], False),
    ],
)
def test_the_default_port_is_replaced_only_while_it_is_in_use(monkeypatch, decorator, arguments, uses_free_port):
    @click.command()
    @decorator
    def print_address(listen):
        click.echo(listen, nl=False)

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        monkeypatch.setattr(options, "DEFAULT_MAP_PORT", port)
        assert CliRunner().invoke(print_address, arguments).output == f"127.0.0.1:{0 if uses_free_port else port}"
    assert CliRunner().invoke(print_address, arguments).output == f"127.0.0.1:{port}"
