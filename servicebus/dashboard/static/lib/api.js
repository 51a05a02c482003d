// The JSON API. Its address is relative, so the dashboard works under any prefix.

const BASE = "api/v1/sagas/";
const TOKEN = `servicebus-token ${location.pathname}`;
const PATIENCE_MS = 60_000;

export class ApiError extends Error {
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** The application that hosts the dashboard wants a new sign-in, which `signInAt` leads to. */
export class SessionEnded extends ApiError {
  constructor(signInAt) {
    super(403, "Your session has ended, so nothing was done. Sign in to the application in another tab, then try again.");
    this.signInAt = signInAt;
  }
}

/** The token lasts as long as the tab. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** What `describe` last said: the endpoint, and whether changes are allowed. */
export const session = {};

let serverAheadMs = 0;

/** The time by the server's clock, in milliseconds. */
export const now = () => Date.now() + serverAheadMs;

/** A template whose values are percent-encoded, since a key may hold any text. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function query(values) {
  const given = Object.entries(values).filter(([, value]) => value !== null && value !== undefined);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (route, values = {}) => call(route + query(values), {});

export const post = (route, body) =>
  call(route, { method: "POST", headers: { "Content-Type": "application/json" }, body: written(body) });

/** A field that `json` made goes as the text that was typed. */
function written(body) {
  const given = Object.entries(body).filter(([, value]) => value !== undefined);
  return `{${given.map(([name, value]) => `${JSON.stringify(name)}:${value?.verbatim ?? JSON.stringify(value)}`)}}`;
}

export async function request(route, options) {
  const headers = new Headers(options.headers);
  if (token.get()) headers.set("Authorization", `Bearer ${token.get()}`);
  let response;
  try {
    response = await fetch(BASE + withoutDots(route), { ...options, headers, redirect: "manual" });
  } catch {
    throw unanswered(options);
  }
  const stamp = Date.parse(response.headers.get("servicebus-now"));
  if (stamp) serverAheadMs = stamp - Date.now();
  // The API never redirects, and never answers with a page. An application's sign-in does both.
  const isPage = response.headers.get("content-type")?.startsWith("text/html");
  if (response.type === "opaqueredirect" || (response.ok && isPage)) throw new SessionEnded(location.href);
  if (response.ok) return response;
  if (response.headers.has("servicebus-signed-out")) throw new SessionEnded("/");
  const { status } = response;
  const { code, message } = (await response.json().catch(() => null))?.error ?? {};
  // An application may also refuse a change for reasons of its own, such as a missing CSRF token.
  if (code !== "FORBIDDEN" && (status === 401 || (status === 403 && !options.method))) throw new SessionEnded(location.href);
  throw new ApiError(status, message ?? `The server at ${location.host} answered ${status}.${status >= 500 ? doubt(options) : ""}`, code);
}

const doubt = ({ method }) => (method ? " The change may have been made: look before you repeat it." : "");
const unanswered = (options) => new ApiError(0, `The dashboard's server at ${location.host} does not answer.${doubt(options)}`);

/** A browser would take the key `.` or `..` for a step along the path, so it goes in the query. */
function withoutDots(route) {
  const found = route.match(/^([^?]*\/)(\.\.?)(\/[^?]*)?(?:\?(.*))?$/s);
  if (!found) return route;
  const [, before, dots, after = "", rest] = found;
  return `${before}-${after}?dots=${dots}${rest ? `&${rest}` : ""}`;
}

async function call(route, options) {
  const response = await request(route, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) });
  const text = await response.text().catch(() => Promise.reject(unanswered(options)));
  return parse(text);
}

/** `JSON.parse`, but a 64-bit id keeps its digits. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(context.source) : value,
  );
