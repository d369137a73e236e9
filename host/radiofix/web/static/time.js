/** @file Measures elapsed time, and formats durations and timestamps. */

const DURATION_UNITS = [["d", 86_400], ["h", 3600], ["min", 60], ["s", 1]];

/**
 * Start a stopwatch. The monotonic clock pauses while a phone sleeps, and the wall clock can be set back,
 * so the stopwatch reads whichever has advanced more.
 * @returns {() => number} A function that returns the elapsed time in seconds.
 */
export function startStopwatch() {
  const wallStartMs = Date.now();
  const monotonicStartMs = performance.now();
  return () => Math.max(Date.now() - wallStartMs, performance.now() - monotonicStartMs) / 1000;
}

/**
 * Format a duration in its two largest units, such as "1 min 41 s" or "3 h 5 min".
 * @param {number} seconds
 * @returns {string}
 */
export function formatDuration(seconds) {
  const total = Math.max(Math.round(seconds), 0);
  if (total < 60) return `${total} s`;
  const index = DURATION_UNITS.findIndex(([, size]) => total >= size);
  const [[majorUnit, majorSize], [minorUnit, minorSize]] = DURATION_UNITS.slice(index);
  const major = `${Math.floor(total / majorSize)} ${majorUnit}`;
  const minorCount = Math.floor((total % majorSize) / minorSize);
  return minorCount ? `${major} ${minorCount} ${minorUnit}` : major;
}

/**
 * Format an age, such as "1 min 41 s ago".
 * @param {number} seconds
 * @returns {string}
 */
export function formatAge(seconds) {
  return `${formatDuration(seconds)} ago`;
}

/**
 * Set a datetime-local input.
 * @param {HTMLInputElement} input
 * @param {number} timeS Seconds since the epoch.
 */
export function setTimeInput(input, timeS) {
  const offsetS = 60 * new Date(1000 * timeS).getTimezoneOffset();
  input.value = new Date(1000 * (timeS - offsetS)).toISOString().slice(0, 19);
}

/**
 * Read a datetime-local input.
 * @param {HTMLInputElement} input
 * @returns {number} Seconds since the epoch, or NaN if the input is incomplete.
 */
export function readTimeInput(input) {
  return new Date(input.value).getTime() / 1000;
}
