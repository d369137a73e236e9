/** @file The player that selects which moment of a log is shown. */
import { getById, setText } from "./dom.js";
import { readTimeInput, setTimeInput, startStopwatch } from "./time.js";

/**
 * Connect the player's controls.
 * @returns {import("./page.js").Mode}
 */
export function startReplay() {
  /** The selected time and the log's first and last time, in seconds since the epoch. Null until the first state. */
  let timeS = null;
  let startS = null;
  let endS = null;
  /** While playing, returns the real time since `timeS` was last advanced. */
  let getElapsedS = null;

  /** Select `targetS`, limited to the log's span. */
  function seekWithinLog(targetS) {
    if (timeS !== null) timeS = Math.min(Math.max(targetS, startS), endS);
  }

  function setPlaying(isPlaying) {
    getElapsedS = isPlaying ? startStopwatch() : null;
    setText(getById("play"), isPlaying ? "Pause" : "Play");
    if (isPlaying && timeS >= endS) seekWithinLog(startS);
  }

  getById("play").onclick = () => setPlaying(!getElapsedS);
  getById("time").oninput = () => seekWithinLog(startS + getById("time").valueAsNumber);
  getById("step-back").onclick = () => seekWithinLog(timeS - Number(getById("step").value));
  getById("step-forward").onclick = () => seekWithinLog(timeS + Number(getById("step").value));
  // A typed time is not limited to the log: the page shows what was known then, which may be nothing.
  getById("clock").onchange = () => {
    const typedS = readTimeInput(getById("clock"));
    if (Number.isFinite(typedS)) timeS = typedS;
  };

  return {
    getLinkLabel: () => "replay",
    getTime() {
      if (getElapsedS) {
        seekWithinLog(timeS + Number(getById("speed").value) * getElapsedS());
        getElapsedS = startStopwatch();
        if (timeS >= endS) setPlaying(false);
      }
      return timeS;
    },
    draw(state) {
      [startS, endS] = state.span;
      timeS ??= state.t;
      Object.assign(getById("time"), { max: endS - startS, value: timeS - startS });
      if (document.activeElement !== getById("clock")) setTimeInput(getById("clock"), state.t);
      const firstTime = new Date(1000 * startS).toLocaleString();
      getById("tags").dataset.empty = `No position at this time. The log begins at ${firstTime}.`;
    },
  };
}
