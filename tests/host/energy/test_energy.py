"""Capture analysis, the meters, and the battery estimate."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from radiofix.energy import battery_model, captures
from radiofix.energy.profile import EnergyProfile, PowerState
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site.boards import load_board
from radiofix_node.protocol.phases import CODES
from support.battery import compare_fix_rates
from support.commands import get_error_message, run_command
from support.sites import make_site

# One fix: microseconds, amperes and the code on the pins.
WAVEFORM = list(
    zip((4000, 70_000, 4000, 1000, 3000, 118_300), (0.02, 0.09, 0.02, 0.02, 0.3, 1.3e-4), CODES, strict=True)
)
PERIOD_S = sum(step[0] for step in WAVEFORM) / 1e6
FIX_C = sum(us * amperes for us, amperes, _ in WAVEFORM[:-1]) / 1e6
MEAN_A = sum(us * amperes for us, amperes, _ in WAVEFORM) / 1e6 / PERIOD_S


def sample_waveform(rate_hz=20_000, periods=5):
    """Return the times, currents and pin codes of WAVEFORM, with gaps of dropped samples."""
    time_s = np.arange(round(periods * PERIOD_S * rate_hz) + 1) / rate_hz
    step = np.searchsorted(np.cumsum([step[0] for step in WAVEFORM]) / 1e6, (time_s + 1e-9) % PERIOD_S)
    _, current_a, code = np.array(WAVEFORM)[step].T
    is_recorded = ~((time_s % PERIOD_S > 0.02) & (time_s % PERIOD_S < 0.05) & (time_s > PERIOD_S))
    return time_s[is_recorded], current_a[is_recorded], code[is_recorded].astype(int)


def analyze_capture(*arguments):
    return json.loads(run_command("energy", "analyze", *arguments, "--json"))


def build_capture_layouts():
    time_s, current_a, code = sample_waveform()
    bits = [f"{pins:03b}"[::-1] + "0X-00" for pins in code]
    statistics = {"current": current_a, "voltage": 3.0, "power": 3 * current_a, "charge": 0, "energy": 0}
    timestamps = (pd.Timestamp("2026-01-02 23:59:59.5") + pd.to_timedelta(time_s, "s")).strftime("%Y%m%dT%H%M%S.%fZ")
    ppk2 = {"Timestamp(ms)": 1e3 * time_s, "Current(uA)": 1e6 * current_a}
    return {
        "ppk2": (ppk2 | {"D0-D7": bits}, {}),
        "ppk2, a column a pin": (ppk2 | {f"D{n}": code >> n & 1 for n in range(8)}, {}),
        "ppk2, saved by Excel": (ppk2 | {"D0-D7": bits}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}),
        "joulescope statistics": ({"#time": time_s + 5} | statistics, {}),
        "joulescope in UTC": ({"#time": timestamps} | statistics, {"lineterminator": "\r\n"}),
        "joulescope waveform": (
            {"# time": time_s, "JS220-001.i": current_a, "JS220-001.v": 3.0},
            {"float_format": "%.9e"},
        ),
        "joulescope without a header": ({"time": time_s} | statistics, {"header": False}),
    }


@pytest.mark.parametrize("name", build_capture_layouts())
def test_each_reader_recovers_the_charge_across_gaps_and_chunks(name, monkeypatch):
    monkeypatch.setattr(captures, "_CHUNK_ROWS", 3001)
    columns, options = build_capture_layouts()[name]
    pd.DataFrame(columns).to_csv("capture.csv", index=False, **options)
    metrics = analyze_capture("capture.csv", *["--volts", 3] * ("ppk2" in name), "--plot", "current.png")
    assert metrics["charge_c"] == pytest.approx(5 * PERIOD_S * MEAN_A, rel=0.005)
    assert metrics["energy_j"] == pytest.approx(3 * metrics["charge_c"])
    assert metrics["lost_samples"] == pytest.approx(4 * 600, abs=8)
    if "ppk2" in name:
        assert metrics["charge_per_fix_c"] == pytest.approx(FIX_C, rel=0.005)
        assert [row["time_s"] for row in metrics["phases"]] == pytest.approx([s[0] / 1e6 for s in WAVEFORM], abs=1e-4)


def test_joulescope_without_times_gets_them_from_its_running_charge():
    current_a = np.tile([0.1, 0.3], 50)
    columns = {"#current": current_a, "voltage": 3, "power": 0, "charge": np.cumsum(current_a) * 0.5, "energy": 0}
    pd.DataFrame(columns).to_csv("capture.csv", index=False)
    assert analyze_capture("capture.csv")["duration_s"] == pytest.approx(49.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no samples"),
        ("Current(uA),D0-D7\n5,00000000\n6,00000000\n", "time stamps"),
        ("x,y,a,b,c,d\n0,1,-5,-5,-5,-5\n1,1,-5,-5,-5,-5\n", "names no current"),
        ("time,current\n0,1\n", "two or more"),
        ("time,current\n0,1\n2,1\n1,1\n", "timestamps decrease"),
        ("time,current\n0,1\n1,lots\n", "sample 2 has 'lots'"),
        ('# radiofix capture {"format": 9}\ntime_s,current_a,pins\n0,1,0\n', "newer"),
    ],
)
def test_an_invalid_capture_is_rejected_with_its_cause(text, cause):
    Path("capture.csv").write_text(text)
    assert cause in get_error_message("energy", "analyze", "capture.csv")


@pytest.mark.parametrize("chip", ["ina219", "ina226"])
def test_the_meter_firmware_recovers_a_known_waveform(chip, real_micropython):
    site = make_site()
    with VirtualSite(site, site.load_key()) as virtual:
        wiring = {"chip": chip, "ohms": 0.1, "volts": 3.3, "waveform": WAVEFORM}
        board = virtual.add_blank_board("meter", (0, 0, 0), meter=wiring)
        run_command("flash", "--port", virtual.get_port_url("meter"), "--role", "meter")
        for at_ms in range(20_000, 20_050, 5):  # corrupt one serial line
            virtual.medium.schedule_at(virtual.medium.now_us + 1000 * at_ms, lambda: board.output.extend(b"~"))
        command = (
            "energy",
            "measure",
            "--port",
            virtual.get_port_url("meter"),
            "-o",
            "capture.csv",
            "--duration",
            40,
            "--json",
        )
        metrics = json.loads(run_command(*command))
        assert "exists" in get_error_message(*command)
    assert metrics["mean_current_a"] == pytest.approx(MEAN_A, rel=0.005)
    assert metrics["energy_j"] == pytest.approx(3.3 * metrics["charge_c"], rel=0.002)
    assert metrics["charge_per_fix_c"] == pytest.approx(FIX_C, rel=0.02)
    assert 0 < metrics["lost_samples"] <= 48
    assert metrics["sleep_current_a"] is None
    assert any("cannot resolve" in note for note in metrics["notes"])


class FakePpk2(threading.Thread):
    """The PPK2's serial protocol on a pseudo-terminal. It streams one second, with a gap of 20 samples."""

    def __init__(self):
        super().__init__(daemon=True)
        self.master_fd, self.slave_fd = os.openpty()
        self.commands = []
        self.start()

    def run(self):
        while True:
            command = os.read(self.master_fd, 1)[0]
            self.commands.append(
                (command, *(os.read(self.master_fd, 1)[0] for _ in range({12: 1, 13: 2, 17: 1}.get(command, 0))))
            )
            if command == 0x19:
                os.write(self.master_fd, b"Calibrated: 0\nR3: 1.0\nGS3: 0\nEND\n")
            if command == 6:
                index = np.delete(np.arange(100_001), np.s_[500:520])
                with open(self.master_fd, "wb", closefd=False) as stream:
                    stream.write((1000 | 3 << 14 | index % 64 << 18).astype("<u4").tobytes())


@pytest.mark.parametrize("source", [(), ("--source-volts", 3.3)])
def test_a_ppk2_supplies_power_only_with_source_volts(source):
    ppk2 = FakePpk2()
    command = "energy", "measure", "--meter", "ppk2", "--port", os.ttyname(ppk2.slave_fd), "-o", "capture.csv"
    assert "could harm" in get_error_message(*command, "--source-volts", 5)
    assert not ppk2.commands
    metrics = json.loads(run_command(*command, "--duration", 2, "--json", *source))
    assert metrics["charge_c"] == pytest.approx(4000 * 1.8 / 163840, rel=0.005)
    assert metrics["lost_samples"] == 20
    sourcing = [(13, 12, 228), (17, 2), (12, 1)]
    assert ppk2.commands[2:5] == (sourcing if source else [(17, 1), (13, 12, 228), (12, 1)])


def run_estimate(*options, radio="espnow", interval=10):
    arguments = (
        "--board",
        "esp32c3",
        "--radio",
        radio,
        "--interval",
        interval,
        "--battery-mah",
        1000,
        "--supply",
        "chip",
    )
    return json.loads(run_command("energy", "estimate", *arguments, *options, "--json"))


def test_a_fix_costs_a_fifteenth_of_a_wifi_scan_and_a_battery_lasts_40_days(real_micropython):
    espnow, wifi = run_estimate(), run_estimate(radio="wifi")
    assert espnow["charge_per_fix_c"] <= wifi["charge_per_fix_c"] / 15
    assert espnow["battery_days"] >= 40
    assert sum(row["time_s"] for row in espnow["phases"]) == pytest.approx(10)
    assert (espnow["basis"], wifi["largest_consumer"]) == ("modelled", "radio")


def test_sleep_is_chosen_by_its_break_even_time(real_micropython):
    for interval, better, worse in ((30, "light", "deep"), (1800, "deep", "light")):
        automatic = run_estimate(interval=interval)
        assert automatic["sleep"] == better
        assert automatic["battery_days"] > run_estimate("--sleep", worse, interval=interval)["battery_days"]


def test_a_deep_sleep_that_the_firmware_would_not_take_is_not_modelled(real_micropython):
    arguments = "--board", "esp32c3", "--radio", "espnow", "--battery-mah", 1000
    assert "too short" in get_error_message("energy", "estimate", *arguments, "--interval", 1, "--sleep", "deep")


def test_a_measurement_calibrates_the_currents(real_micropython):
    time_s, current_a, code = sample_waveform()
    pd.DataFrame({"time_s": time_s, "current_a": 2 * current_a, "pins": code}).to_csv("capture.csv", index=False)
    metrics = run_estimate("--calibrate", "capture.csv")
    *awake, sleep = metrics["phases"]
    assert sleep["charge_c"] / sleep["time_s"] == pytest.approx(2.6e-4)
    assert metrics["charge_per_fix_c"] / sum(row["time_s"] for row in awake) == pytest.approx(
        2 * FIX_C / 0.082, rel=0.01
    )


def test_a_lower_rate_while_stationary_doubles_the_battery_life(real_micropython):
    fixed, adaptive = compare_fix_rates(cycle_count=1)
    assert adaptive["battery_days"] >= 2 * fixed["battery_days"]
    assert adaptive["longest_delay_s"] <= 61


def test_the_battery_model_computes_charges_from_a_given_profile():
    supply = load_board("esp32c3").supply["chip"]
    durations_s = {("radio", PowerState.RECEIVE): 0.02, ("radio", PowerState.TRANSMIT): 0.001}
    costs = battery_model.compute_awake_costs(EnergyProfile(durations_s, 0, None), supply)
    (radio,) = [cost for cost in costs if cost.time_s]
    assert (radio.phase, radio.time_s) == ("radio", pytest.approx(0.021))
    assert radio.charge_c == pytest.approx((0.02 * supply.receive_ma + 0.001 * supply.transmit_ma) / 1000)
    assert sum(cost.charge_c for cost in battery_model.calibrate_costs(costs, 0.1)) == pytest.approx(0.0021)
    assert battery_model.compute_sleep_cost(costs, 10, 1e-4).charge_c == pytest.approx(9.979e-4)


def test_an_estimate_without_a_site_names_only_the_missing_options():
    arguments = "energy", "estimate", "--board", "esp32c3", "--battery-mah", 1000
    assert "also give --radio and --interval" in get_error_message(*arguments)
    assert get_error_message(*arguments, "--interval", 10).strip().endswith("also give --radio")
