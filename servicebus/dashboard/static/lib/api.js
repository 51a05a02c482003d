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

/** The token lasts as long as the tab. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** What `describe` last said: the endpoint, and whether changes are allowed. */
export const session = {};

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
    response = await fetch(BASE + route, { ...options, headers });
  } catch {
    const doubt = options.method ? " The change may have been made: look before you repeat it." : "";
    throw new ApiError(0, `The dashboard's server does not answer.${doubt}`);
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new ApiError(response.status, answer?.error?.message ?? `The server answered ${response.status}.`, answer?.error?.code);
}

async function call(route, options) {
  const response = await request(route, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) });
  return parse(await response.text());
}

/** `JSON.parse`, but a 64-bit id keeps its digits. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(context.source) : value,
  );
