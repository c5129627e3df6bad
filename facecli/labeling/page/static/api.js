// Requests to the server, and the queue that orders them.

const REQUEST_TIMEOUT_MS = 120_000;

/** `isRefusal` is true if the server rejected the request. After any other failure, a change may have been saved. */
export class RequestError extends Error {
  constructor(message, { isRefusal = false, isStale = false } = {}) {
    super(message);
    Object.assign(this, { isRefusal, isStale });
  }
}

/** GET `url`, or POST `body` to it, and return the parsed response. Throw `RequestError` on any failure. */
export async function requestJson(url, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch(() => {
    throw new RequestError("label-faces does not answer. If it is not running, start it again and open the address that it prints.");
  });
  const payload = await response.json().catch(() => null);
  if (response.ok && payload) return payload;
  const message = payload?.error ?? `the server returned status ${response.status}. Open the address that label-faces printed.`;
  throw new RequestError(message, { isRefusal: response.status >= 400 && response.status < 500, isStale: payload?.isStale });
}

let lastTask = Promise.resolve();
let taskCount = 0;

/** The number of tasks that are running or waiting. */
export const getTaskCount = () => taskCount;

/** Run `task` after all earlier ones. Saves and loads share this queue, so no response overtakes another. */
export function enqueueTask(task) {
  taskCount++;
  const result = lastTask.then(task).finally(() => taskCount--);
  lastTask = result.catch(reportError);
  return result;
}
