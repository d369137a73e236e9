"""Fixtures and settings for all tests."""

import os

import pytest
from hypothesis import HealthCheck, settings

from radiofix.simulator import scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix_codegen.runners import micropython
from support.broker import Mosquitto
from support.commands import require_program

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Turn a skipped test into a failure in CI."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Run each test in an empty working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_micropython():
    """The path of a MicroPython interpreter with Viper. Skips the test if there is none."""
    return micropython.find_or_install_interpreter() or pytest.skip(
        "needs MicroPython 1.29 with Viper on PATH, or access to conda-forge"
    )


@pytest.fixture(scope="session")
def rv32_toolchain(real_micropython):
    """Skips the test unless MicroPython can be built and run for RV32."""
    require_program("riscv64-unknown-elf-gcc", "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf")
    require_program("cc", "gcc libc6-dev")
    require_program("qemu-riscv32", "qemu-user")


@pytest.fixture(scope="session")
def office_model(real_micropython):
    """A model of the demo office in beacon mode."""
    with VirtualSite(scenarios.create_office_site(mode="beacon"), scenarios.KEY, is_static=True) as virtual:
        return scenarios.train_site_model(virtual)


@pytest.fixture
def mosquitto():
    """A running MQTT broker."""
    broker = Mosquitto()
    broker.start()
    yield broker
    broker.stop()
