// One user's connection to the service. Everything that the dashboard remembers about a tenant is kept here, so
// ending the session forgets it all. Paths are relative, so they work under a proxy's path prefix.

const TIMEOUT_MS = 30_000;

export class ServiceError extends Error {
  // `status` is undefined if the service did not answer.
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get isOutage() {
    return !this.status || this.status >= 500;
  }
}

// A template tag for paths. It encodes each value, because a name may hold `/`, `#` or `?`.
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function queryString(parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return query && `?${query}`;
}

// `crypto.randomUUID` is missing on pages that are served over plain HTTP.
export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export class Session {
  viewer = {};
  // This is the service's time at its latest answer, in seconds. The browser's own clock may be wrong.
  now = null;
  fileNames = new Map();
  lastRequest = null;
  lastModels = null;
  // This maps each replayed delivery to the time of its last try before the replay.
  replays = new Map();
  // This maps each action that has not succeeded yet to its Idempotency-Key.
  idempotencyKeys = new Map();
  #ending = new AbortController();

  constructor(key = null, id = "keyless") {
    this.key = key;
    this.id = id;
  }

  static resume() {
    return new Session(...JSON.parse(sessionStorage.getItem("session") ?? "[]"));
  }

  save() {
    sessionStorage.setItem("session", JSON.stringify([this.key, this.id]));
  }

  static forgetSaved() {
    sessionStorage.removeItem("session");
  }

  // This aborts the requests in flight, so that no late answer reaches the next user.
  end() {
    this.#ending.abort();
  }

  get ended() {
    return this.#ending.signal;
  }

  get(url, parameters = {}) {
    return this.#call(url + queryString(parameters), {});
  }

  // `body` is an object, JSON text or a `FormData`.
  post(url, body = {}, idempotencyKey = null) {
    const isUpload = body instanceof FormData;
    return this.#call(url, {
      method: "POST",
      body: isUpload || typeof body === "string" ? body : JSON.stringify(body),
      headers: idempotencyKey && { "Idempotency-Key": idempotencyKey },
      mayTakeLong: isUpload,
    });
  }

  delete(url, parameters = {}) {
    return this.#call(url + queryString(parameters), { method: "DELETE" });
  }

  download(url) {
    return this.#call(url, { read: (response) => response.blob(), mayTakeLong: true });
  }

  async #call(url, { method, body, headers, mayTakeLong, read = (response) => response.json() }) {
    const timeout = new AbortController();
    const timer = !mayTakeLong && setTimeout(() => timeout.abort(), TIMEOUT_MS);
    let response, refusal;
    try {
      response = await fetch(url, {
        method,
        body,
        headers: { ...headers, ...(this.key && { Authorization: `Bearer ${this.key}` }) },
        cache: "no-store",
        signal: AbortSignal.any([this.ended, timeout.signal]),
      });
      if (response.ok) {
        this.now = (Date.parse(response.headers.get("Date")) || Date.now()) / 1000;
        return await read(response);
      }
      refusal = await response.json().catch(() => null);
    } catch {
      throw new ServiceError(`The service ${timeout.signal.aborted ? "is not answering" : "cannot be reached"}.`);
    } finally {
      clearTimeout(timer);
    }
    throw new ServiceError(refusal?.error?.message ?? `The service answers ${response.status}.`, response.status);
  }
}
