// Parts that several pages use.

import { session } from "./api.js";
import { h } from "./dom.js";
import { words } from "./format.js";
import { notify } from "./notices.js";

const TONES = {
  good: ["completed", "succeeded"],
  busy: ["running", "pending", "active", "open"],
  warn: ["compensating", "cancelling", "waiting_resolution", "unknown", "timed_out", "resolution_pending"],
  bad: ["failed", "manual_intervention", "halted", "rejected"],
};

export const STYLES = { process: "Process", pure: "Pure saga", workflow: "Workflow", workflow_step: "Workflow step" };

export function toneOf(status) {
  if (status.endsWith(":paused")) return "warn";
  return Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "plain";
}

export const badge = (status) => h(`span.badge.${toneOf(status ?? "")}`, words(status ?? "no status"));

export const heading = (title, detail, actions) =>
  h("div.heading", h("div", h("div.row", title), detail && h("p.dim", detail)), h("div.row", actions));

export const card = (title, { aside, tone } = {}, ...content) =>
  h(
    tone ? `section.card.alarm.${tone}` : "section.card",
    { "aria-label": title, "data-key": title },
    h("header", h("h2", title), aside && h("div.row.end", aside)),
    content,
  );

export const empty = (title, text, action) => h("div.empty", h("strong", title), h("p", text), action);

/** Pairs of a name and a value. Those with no value are left out. */
export const facts = (pairs) =>
  h("dl.facts", pairs.filter(([, value]) => value || value === 0).map(([name, value]) => [h("dt", name), h("dd", value)]));

export const fold = (title, ...content) => h("details", { "data-key": title }, h("summary", title), content);

/** A column is a title, with classes behind it: "Count.right". On a narrow screen, many columns become labelled lines. */
export function table(columns, rows, keyOf, cellsOf) {
  const heads = columns.map((column) => column.split("."));
  const cell = (tag, index, content) => h([tag, ...heads[index].slice(1)].join("."), { "data-label": heads[index][0] }, content);
  const row = (item) => h("tr", { "data-key": keyOf(item) }, cellsOf(item).map((it, index) => cell("td", index, it)));
  return h(columns.length > 2 ? "table.stacks" : "table", h("thead", h("tr", heads.map(([title], index) => cell("th", index, title)))), h("tbody", rows.map(row)));
}

/** The link of a row, which j and k move between. */
export const rowLink = (href, ...content) => h("a", { href, "data-row": true }, content);

/** A button that changes something. It is absent when read-only, and ignores clicks while it works. */
export function action(label, run, kind) {
  async function onclick({ currentTarget: button }) {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    try {
      await run();
    } catch (error) {
      notify("bad", error.message);
    } finally {
      button.ariaDisabled = null;
    }
  }
  return !session.read_only && h(kind ? `button.${kind}` : "button", { type: "button", "data-key": label, onclick }, label);
}

export const field = (label, control, hint) => h("label", label, control, hint && h("small", hint));

/** `options` are pairs of a value and its label. */
export const select = (name, options, chosen) =>
  h("select", { name }, options.map(([value, label]) => h("option", { value, "data-key": value, selected: value === chosen }, label)));
