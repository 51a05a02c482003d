// One poisoned message: what it said, and how it failed.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, block, count, jsonBlock } from "../lib/format.js";
import { card, facts, fold, heading } from "../lib/parts.js";
import { go, links, reload } from "../lib/routes.js";
import { entryActions } from "./mending.js";
import { sagaLink } from "./poison.js";

const LAST_LINES = 12;

export const title = () => "Poisoned message";

/** An entry never changes, and reading one walks the queue. */
export const live = false;
export const load = ({ names: [entry] }) => get(path`poison/${entry}`);

export function render(it) {
  const group = links.poison({ error_type: it.error_type ?? "", handler: it.handler ?? "" });
  const here = location.hash;
  const leave = () => (location.hash === here ? go(group) : reload());
  const headers = Object.entries(it.headers).map(([name, value]) => [name, h("code.reason", typeof value === "string" ? value : JSON.stringify(value))]);
  return [
    heading(
      h("h1", h("a.dim", { href: group }, "Poisoned"), " ", it.type ?? "message"),
      ["Failed ", ago(it.failed_at), `, after ${count(it.attempts, "attempt")}`],
      entryActions(it, leave),
    ),
    card(it.error_type ?? "Unknown error", { tone: "bad" }, block(it.reason)),
    h(
      "div.columns",
      h(
        "div.stack",
        card("Body", { aside: it.body.encoding !== "utf-8" && h("small", "Not text, so shown as base64") }, jsonBlock(it.body.content)),
        it.traceback && traceback(it.traceback),
      ),
      card("Details", {}, h("div.padded", facts([
        ["Saga", it.saga],
        ["Saga key", sagaLink(it)],
        ["Saga told", it.told && h("a", { href: links.saga(it.told.saga, it.told.key) }, `${it.told.saga} ${it.told.key}`)],
        ["Handler", it.handler],
        ["Queue", it.queue],
        ["Message id", it.message_id && h("code", it.message_id)],
        ["Entry", h("code", it.entry)],
        ["Content type", it.content_type],
      ])), h("footer", fold("Headers", facts(headers)))),
    ),
  ];
}

/** The end is what matters, so the outer frames are folded away. */
function traceback(text) {
  const lines = text.trimEnd().split("\n");
  const frames = (some) => h("pre.unwrapped", some.join("\n"));
  const start = Math.max(0, lines.findLastIndex((line, index) => index <= lines.length - LAST_LINES && line.startsWith("  File ")));
  const outer = start > 1 && h("div.padded", fold("Earlier lines", frames(lines.slice(0, start))));
  return card("Traceback", {}, outer, frames(lines.slice(outer ? start : 0)));
}
