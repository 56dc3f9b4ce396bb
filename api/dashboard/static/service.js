// Calls the API with the user's key. Paths are relative, so they work under a proxy's path prefix.

export const keys = {
  get: () => sessionStorage.getItem("key"),
  set: (key) => (key ? sessionStorage.setItem("key", key) : sessionStorage.removeItem("key")),
};

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, options = {}) {
  const headers = keys.get() ? { Authorization: `Bearer ${keys.get()}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Refusal("The service cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error?.message ?? `The service answers ${response.status}.`, response.status);
}

export async function get(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return (await call(`${path}?${query}`)).json();
}

export async function post(path, body = {}) {
  const encoded = body instanceof FormData ? body : JSON.stringify(body);
  return (await call(path, { method: "POST", body: encoded })).json();
}
