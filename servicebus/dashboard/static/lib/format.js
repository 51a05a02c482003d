// Numbers, times and JSON, for people to read.

import { now } from "./api.js";
import { h } from "./dom.js";

const UNITS = [["d", 86_400], ["h", 3600], ["min", 60], ["s", 1]];
const TOKENS = /"(?:[^"\\]|\\.)*"|[{[]\s*[}\]]|[{}[\],:]|[^\s{}[\],:"]+/g;
const MOST_COLOURED = 100_000;

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ").replaceAll(":", ", ");

const BUILT_IN = new Map([
  ["ServiceBus.TimedOut", "Deadline"],
  ["ServiceBus.Cancel", "Cancel"],
  ["ServiceBus.Signal", "Signal"],
  ["ServiceBus.ChildEnded", "Child ended"],
]);
/** The inputs that the bus itself gives a saga have plain names. */
export const typeName = (type) => BUILT_IN.get(type) ?? type;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  const [unit, size] = UNITS.find(([, size]) => seconds >= size);
  return `${Math.round(seconds / size)} ${unit}`;
}

export const secondsSince = (iso) => (now() - Date.parse(iso)) / 1000;

/** "5 min ago" or "in 2 d", with the exact time for a tooltip. */
export function ago(iso) {
  if (!iso) return h("span.dim", "–");
  const seconds = secondsSince(iso);
  const text = Math.abs(seconds) < 2 ? "now" : seconds > 0 ? `${duration(seconds)} ago` : `in ${duration(-seconds)}`;
  return h("time", { datetime: iso, title: iso }, Number.isNaN(seconds) ? iso : text);
}

/** In the browser's time zone. Swedish is the locale that writes it as ISO does. */
export const moment = (iso) => h("time", { datetime: iso, title: iso }, new Date(iso).toLocaleString("sv"));

export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** Only white space changes, so 1.10 and long integers stay as they were sent. Other text is left alone. */
export const indented = (text) => (isJson(text) ? pieces(text).join("") : text);

export function jsonBlock(text) {
  if (text.length > MOST_COLOURED || !isJson(text)) return block(text);
  return block(
    pieces(text).map((piece, index, all) => {
      if (all[index + 1] === ": ") return h("span.name", piece);
      return /^[-\w]/.test(piece) ? h("span.literal", piece) : piece;
    }),
  );
}

export const block = (content) => h("pre", content);

function pieces(text) {
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 32))}`;
  return text.match(TOKENS).map((token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (["{", "[", ","].includes(token)) return token + line();
    if (["}", "]"].includes(token)) return line() + token;
    return token === ":" ? ": " : token;
  });
}
