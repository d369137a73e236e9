"""Sets up Home Assistant's core for the scripts beside this file, which run in its environment."""

from pathlib import Path

from homeassistant import auth, bootstrap, config_entries, core, loader
from homeassistant.setup import async_setup_component


async def set_up_core(http_port, domains, skipped_domains=()):
    """Return a core, not yet started, with HTTP on loopback and `domains`. `skipped_domains` count as set up."""
    Path("configuration.yaml").touch()
    hass = core.HomeAssistant(str(Path.cwd()))
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    for domain in skipped_domains:
        hass.config.components.add(domain)
    config = {"http": {"server_host": ["127.0.0.1"], "server_port": http_port}}
    for domain in ("homeassistant", "http", *domains):
        assert await async_setup_component(hass, domain, config), domain
    assert hass.http.server_host == ["127.0.0.1"], "the HTTP server must listen on loopback only"
    return hass
