"""Recalibrates the site's model from logged scans while `monitor` runs, and deploys the result to the tags."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import astuple
from pathlib import Path
from threading import Thread

from radiofix_codegen.model.model_types import Model, RadioMap

from ..errors import RadiofixError
from ..gateway.health import AnchorFault
from ..gateway.session import GatewaySession
from ..io.model_file import load_model
from ..io.scans import Anchors
from ..log.fix_log import FixLog
from ..provisioning.deploy import Rollout
from ..site import Site
from ..site.model_history import ModelHistory, compute_model_id
from ..training.unsupervised import log_scans
from ..training.unsupervised.large_site.recalibration import has_dense_map
from ..training.unsupervised.learn import learn_from_scans
from ..training.unsupervised.result import LearningResult

log = logging.getLogger(__name__)
CHECK_INTERVAL_S = 600.0
_WINDOW_S = 86_400.0  # a day's ordinary use passes through most rooms
_LARGE_SITE_WINDOW_S = 3600.0  # a thousand tags log 720,000 scans in this time
_FIRST_CHECK_FRACTION = 0.1  # of CHECK_INTERVAL_S, so that an initial model improves soon after the start
_POLL_INTERVAL_S = 2.0
_ROLLOUT_TIMEOUT_S = 120.0  # without progress
_ROLLOUT_RETRY_S = 3600.0


def find_better_model(log_path: Path, model: Model, anchors: Anchors, start_s: float) -> LearningResult | None:
    """Learn from the log's scans since the epoch time `start_s`, and return the result if it should replace `model`.

    A calibrated model is replaced only when an anchor has a fault, so that small updates cannot accumulate to drift.
    An initial one is replaced once the scans cover the site, or else refined by the RSSI between the anchors.
    """
    with FixLog(log_path, create=False) as fix_log:
        scans = log_scans.read_log_scans(fix_log, anchors, start_s, model=model)
        links = log_scans.read_link_rssi(fix_log, anchors)
    result = learn_from_scans([scans] if len(scans) else [], anchors, model, None, links)
    if not model.is_initial:
        return result if result.faults else None
    if result.coverage.is_sufficient:
        return result
    if links and model.map_source == "anchor_positions":
        return learn_from_scans([], anchors, model, None, links)
    return None


class Recalibrator:
    """A listener of the monitor that checks the model periodically, on a thread so that the gateway is still served.

    With `is_for_devices` it maintains the devices' model instead of the tags'. Each of `on_model_change` is called
    with the model whenever the model history changes.
    """

    def __init__(self, session: GatewaySession, is_for_devices: bool = False) -> None:
        self._session = session
        self._is_for_devices = is_for_devices
        self._history = ModelHistory(session.site.get_data_directory(session.is_simulated), is_for_devices)
        self._faults: dict[str, AnchorFault] = {}
        self.on_model_change: list[Callable[[Model], None]] = []
        self.pending_check: Future[LearningResult | None] | None = None
        self._model: Model | None = None
        self._rollout: Rollout | None = None
        self._history_mtime_ns = 0
        self._polled_s = -_POLL_INTERVAL_S
        self._changed_anchors = set[int]()
        self._next_check_s = session.clock.time() + _FIRST_CHECK_FRACTION * CHECK_INTERVAL_S
        self._next_rollout_s = 0.0
        self._window_start_s = 0.0

    @property
    def _site(self) -> Site:
        return self._session.site.to_device_site() if self._is_for_devices else self._session.site

    def __call__(self, *_: object) -> None:
        """Advance the rollout, and start a check or apply its result when that is due."""
        now_s = self._session.clock.time()
        if self._rollout:
            self._step_rollout(now_s)
        if now_s - self._polled_s < _POLL_INTERVAL_S:
            return
        self._polled_s = now_s
        try:
            self._reload_changed_history(now_s)
            if self.pending_check and self.pending_check.done():
                finished_check = self.pending_check
                self.pending_check = None
                self._apply_result(finished_check.result())
            elif not self.pending_check and now_s >= self._next_check_s:
                self._next_check_s = now_s + CHECK_INTERVAL_S
                self._start_check()
        except (RadiofixError, OSError) as error:
            log.warning("Recalibration is postponed: %s", error)

    def _reload_changed_history(self, now_s: float) -> None:
        """Load the current model if the history was modified. Start a rollout after a recalibration or an undo."""
        mtime_ns = self._history.path.stat().st_mtime_ns if self._history.path.exists() else 0
        if mtime_ns == self._history_mtime_ns:
            return
        self._history_mtime_ns = mtime_ns
        self.pending_check = None
        self._rollout = None
        self._next_rollout_s = now_s
        changes = self._history.read_changes()
        self._model = None
        if not (active_changes := [change for change in changes if not change.undone]):
            return
        latest_change = active_changes[-1]
        self._model = load_model(self._history.get_model_path(active_changes[-1]))
        self._window_start_s = min(latest_change.t, self._session.clock.wall_time())
        self._report_faults(
            {fault.anchor: AnchorFault(fault.description, healed=True) for fault in latest_change.faults}
        )
        for callback in self.on_model_change:
            callback(self._model)
        if latest_change.by == "healing" or changes[-1].undone:  # a model from outside the history is not replaced
            tag_numbers = {tag.number for tag in self._site.tags}
            known_model_ids = self._history.get_model_ids(*changes)
            self._rollout = Rollout(self._session, self._model, tag_numbers, replaces=known_model_ids)

    def _step_rollout(self, now_s: float) -> None:
        assert self._rollout
        if now_s < self._next_rollout_s:
            return
        try:
            self._rollout.step(_ROLLOUT_TIMEOUT_S)
        except RadiofixError as error:
            log.warning("Deploying the model to the tags is postponed: %s", error)
            self._next_rollout_s = now_s + _ROLLOUT_RETRY_S
        if all(job.result for job in self._rollout.jobs.values()):
            self._rollout = None

    def _start_check(self) -> None:
        """Run `find_better_model` on a thread, if the model has an RSSI map. `pending_check` gets the result."""
        session = self._session
        model = self._model
        if not model or not (isinstance(model.estimator, RadioMap) or has_dense_map(model)):
            return
        window_s = _LARGE_SITE_WINDOW_S if has_dense_map(model) else _WINDOW_S
        if (changed_anchors := set(session.health.links.detect_changes())) - self._changed_anchors:
            self._window_start_s = session.clock.wall_time()  # earlier scans predate the change of an anchor
        self._changed_anchors = changed_anchors
        future = self.pending_check = Future[LearningResult | None]()
        arguments = (
            session.log.path,
            model,
            self._site.get_measured_anchors(),
            max(self._window_start_s, session.clock.wall_time() - window_s),
        )

        def run() -> None:
            try:
                future.set_result(find_better_model(*arguments))
            except Exception as error:  # no failure of learning may stop the logging of fixes
                future.set_exception(RadiofixError(str(error) or type(error).__name__))

        Thread(target=run, daemon=True).start()

    def _report_faults(self, faults: dict[str, AnchorFault]) -> None:
        """Replace the health's faults for this model's anchors with `faults`."""
        health = self._session.health
        self._faults = faults
        anchor_names = set(self._site.get_measured_anchors().names)
        health.faults = {name: fault for name, fault in health.faults.items() if name not in anchor_names} | faults

    def _was_rejected(self, result: LearningResult) -> bool:
        """Return whether this model was deployed before, or the user undid a correction of the same faults."""
        changes = self._history.read_changes()
        user_change_s = max((change.t for change in changes if change.by == "user" and not change.undone), default=0)
        undone_fault_sets = [
            {(fault.anchor, fault.kind) for fault in change.faults}
            for change in changes
            if change.undone and change.t >= user_change_s
        ]
        if {(fault.anchor, fault.kind) for fault in result.faults} in undone_fault_sets:
            return True
        return compute_model_id(result.model) in self._history.get_model_ids(*changes)

    def _apply_result(self, result: LearningResult | None) -> None:
        """Add the result's model to the history, or only report its faults if `heal` is false or it was rejected."""
        if not result:
            self._report_faults({anchor: fault for anchor, fault in self._faults.items() if fault.healed})
            return
        session = self._session
        description = "; ".join(map(str, result.faults)) or result.model.settings
        if not session.site.heal or self._was_rejected(result):
            faults = {fault.anchor: AnchorFault(fault.detail) for fault in result.faults}
            if faults and faults != self._faults:
                log.warning("Faults detected, and not corrected: %s", description)
            self._report_faults(faults)
            return
        log.info("The model is recalibrated: %s. `radiofix heal --undo` reverts this.", description)
        self._history.add_model(
            result.model, description, "healing", t=session.clock.wall_time(), faults=list(map(astuple, result.faults))
        )
        session.health.reset_link_baseline()
