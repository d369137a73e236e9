/** @file HTTP requests to the radiofix server. Every request has a timeout. */

/** A stopped process or a dropped route never closes the connection, so only a timeout detects it. */
const DEFAULT_TIMEOUT_MS = 10_000;
/** For uploads, and for queries that read a long period of the log. */
export const LONG_TIMEOUT_MS = 120_000;

/** The access token from the page's URL. It is empty on a loopback address. */
export const token = new URLSearchParams(location.search).get("token") ?? "";

/** A request that failed. `status` is the HTTP status, or undefined if no response arrived. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Send a request, and return the parsed JSON response, or null for an empty one.
 * @param {string} path
 * @param {RequestInit} options
 * @param {number} timeoutMs Includes the time to read the response's body.
 * @throws {RequestError}
 */
async function sendRequest(path, options, timeoutMs) {
  const headers = { "X-Token": encodeURIComponent(token), ...options.headers };
  let response, text;
  try {
    response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) });
    text = await response.text();
  } catch {
    throw new RequestError("radiofix is not responding. Is the command still running?");
  }
  if (!response.ok) throw new RequestError(text, response.status);
  return text ? JSON.parse(text) : null;
}

/**
 * GET `path`, and return the parsed response.
 * @param {string} path
 * @param {number} [timeoutMs]
 * @throws {RequestError}
 */
export function getJson(path, timeoutMs = DEFAULT_TIMEOUT_MS) {
  return sendRequest(path, {}, timeoutMs);
}

/**
 * POST `body` to `path`, and return the parsed response, or null for an empty one.
 * @param {string} path
 * @param {Blob | object} body A Blob is sent as it is, anything else as JSON.
 * @throws {RequestError}
 */
export function postRequest(path, body) {
  const isFile = body instanceof Blob;
  const headers = { "Content-Type": isFile ? body.type : "application/json" };
  const options = { method: "POST", headers, body: isFile ? body : JSON.stringify(body) };
  return sendRequest(path, options, isFile ? LONG_TIMEOUT_MS : DEFAULT_TIMEOUT_MS);
}

/**
 * Return a random idempotency key, by which the server recognises a repeated request.
 * `crypto.randomUUID` is not available on a page that is served over plain HTTP.
 * @returns {string}
 */
export function createRequestId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
}
