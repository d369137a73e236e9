"""Measures a tag's timing, memory and radio link for `radiofix doctor`."""

import json
from typing import Any

import numpy as np

from radiofix_codegen.runners.batch import Batch
from radiofix_node.protocol import messages, reply_slots

from ..energy.board_measurements import BoardMeasurements
from ..energy.profile import count_mean_instructions
from ..errors import RadiofixError
from ..gateway import ports
from ..gateway.clock import HOST_CLOCK
from ..site import Site
from ..site.model_history import ModelHistory, compute_model_id
from .flash import get_wake_timeout_s, read_site_identity
from .repl import Repl, open_repl

_SLEEP_TEST_DURATION_S = 10.0  # covers the tag's light sleeps, its deep sleep and its restart
_SLOT_TOLERANCE_MS = 1  # a reply may wait for one other frame on the channel
_MAX_FAILURE_FRACTION = 0.2  # of an anchor's replies; more late or lost replies are reported as a problem
_KERNEL_SCAN_COUNT = 4
_KERNEL_INTERVAL_MS = 1000  # as in the firmware's measurement


def _run_diagnostic(repl: Repl, function_name: str) -> dict[str, Any]:
    """Call a function of the firmware's diagnostics module, and parse the JSON that it prints."""
    return dict(json.loads(repl.call_function("diagnostics", function_name).splitlines()[-1]))


def _count_kernel_instructions(site: Site, is_simulated: bool, tag_model_id: int | None) -> int | None:
    """Return the instructions for the scan that the tag timed, or None unless it runs the site's current model."""
    model = ModelHistory(site.get_data_directory(is_simulated)).load_current_model()
    if not model or compute_model_id(model) != tag_model_id:
        return None
    rssi_codes = np.full((_KERNEL_SCAN_COUNT, len(model.anchors)), -1)
    rssi_codes[:, : messages.DIAGNOSTIC_ANCHOR_COUNT] = messages.DIAGNOSTIC_RSSI_CODE
    return round(count_mean_instructions(model, Batch(rssi_codes, np.full(_KERNEL_SCAN_COUNT, _KERNEL_INTERVAL_MS))))


def _analyze_replies(site: Site, results: dict[str, Any]) -> tuple[dict[str, float], list[str]]:
    """Return the fractions of lost and of late replies, and a message for each unreliable anchor."""
    slot_count = results["slots"]
    ping_count = results["pings"]
    window_ms = reply_slots.get_max_window_ms(slot_count)
    reply_count = late_count = 0
    problems = []
    for number, delays_ms in results["delays_ms"].items():
        max_delay_ms = reply_slots.get_max_delay_ms(reply_slots.get_slot(int(number), slot_count))
        reply_count += len(delays_ms)
        late_count += sum(delay_ms > max_delay_ms + _SLOT_TOLERANCE_MS for delay_ms in delays_ms)
        name = site.node_names.get(int(number), number)
        if sum(delay_ms > window_ms for delay_ms in delays_ms) > _MAX_FAILURE_FRACTION * len(delays_ms):
            problems.append(f"{name} often replies after the tag's receive window of {window_ms} ms.")
        elif len(delays_ms) < (1 - _MAX_FAILURE_FRACTION) * ping_count:
            problems.append(f"{name} answered only {len(delays_ms)} of {ping_count} pings.")
    expected_count = len(results["delays_ms"]) * ping_count
    return {"replies_lost": 1 - reply_count / expected_count, "slots_missed": late_count / reply_count}, problems


def measure_tag(site: Site, port: str) -> tuple[BoardMeasurements, list[str]]:
    """Run the diagnostics on the tag at `port`, and return its measurements and a message for each problem.

    The tag restarts twice. Raises RadiofixError if the board is not a tag of `site`, or no anchor replies.
    """
    is_simulated = ports.is_simulated(port, site)
    with open_repl(port, get_wake_timeout_s(site)) as repl:
        identity = read_site_identity(repl, repl.read_board_info(), site)
        if identity["role"] != "tag":
            raise RadiofixError(
                f"the board on {port} has the role {identity['role']}; connect a tag, and power an anchor near it"
            )
        results = _run_diagnostic(repl, "measure_awake")
        if not results["delays_ms"]:
            raise RadiofixError(
                "no anchor answered the tag; power one near it, or set txpower_dbm = 8.5 and flash both"
            )
        clock = getattr(repl.serial, "clock", HOST_CLOCK)
        repl.start_function("diagnostics", "measure_sleep")
    clock.sleep(_SLEEP_TEST_DURATION_S)
    with open_repl(port, get_wake_timeout_s(site), is_restarting=True) as repl:
        results |= _run_diagnostic(repl, "print_sleep_results")
    reply_fractions, problems = _analyze_replies(site, results)
    if results["tuned"] != site.channel:
        problems.append(f"The tag is on channel {results['tuned']}, and was set to {site.channel}.")
    results |= reply_fractions | {"board": identity["board"], "simulated": is_simulated}
    results["kernel_instructions"] = _count_kernel_instructions(site, is_simulated, results.get("model"))
    return BoardMeasurements.model_validate(results), problems
