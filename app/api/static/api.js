// Calls the API with the session cookie. An error response is thrown as an Error with the problem
// document's message, `status` and `code`.

export const session = { current: null };
export const hasScope = (scope) => session.current.scopes.includes(scope);

export function buildQueryString(parameters) {
  const pairs = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

// A template tag that encodes each value as one path segment: encodePath`/users/${name}`.
export const encodePath = (parts, ...values) =>
  String.raw(parts, ...values.map(encodeURIComponent));

export async function sendRequest(method, url, body, contentType = "application/json") {
  const headers = { "X-Picket-Console": "1", "Content-Type": contentType };
  const response = await fetch(url, { method, headers, body }).catch(() => {
    throw new Error("The server is unreachable.");
  });
  const payload = await response.json().catch(() => null);
  if (response.ok) return payload;
  if (response.status === 401 && session.current) location.reload();
  const error = new Error(payload?.detail ?? `The server returned HTTP ${response.status}.`);
  throw Object.assign(error, { status: response.status, code: payload?.code });
}

export const getJson = (url, parameters = {}) =>
  sendRequest("GET", url + buildQueryString(parameters));
export const postJson = (url, body = {}) => sendRequest("POST", url, JSON.stringify(body));
