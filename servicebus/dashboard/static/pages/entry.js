// One poisoned message: what it said, how it failed, and what became of it.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, block, count, jsonBlock } from "../lib/format.js";
import { card, facts, fold, heading } from "../lib/parts.js";
import { currentRoute, links } from "../lib/routes.js";
import { entryActions } from "./mending.js";
import { entryLink, freshness, stateBadge } from "./outcomes.js";
import { sagaLinks } from "./poison.js";

const LAST_LINES = 12;
const LONG_HEADER = 120;

export const title = () => "Poisoned message";

export async function load(route) {
  const it = await get(path`poison/${route.names[0]}/outcome`, route.filters);
  // From here on the address names the message, so this page and any copy of its link follow a retry.
  if (!route.filters.message_id && currentRoute().names[0] === route.names[0]) {
    history.replaceState(null, "", entryLink(it));
    Object.assign(route, currentRoute());
  }
  return it;
}

export const render = (it) => (it.parked ? parked(it.parked, it) : gone(it));

const gone = (it) => [
  heading([h("h1", h("a.dim", { href: links.poison() }, "Poisoned"), " ", it.type ?? "message"), stateBadge(it.state)], freshness(it)),
  card("What became of it", {}, h("div.padded.stack", h("p.whole", it.summary), facts([
    ["As of", it.at && ago(it.at)],
    ["Next try", it.next_try && ago(it.next_try)],
    ["Handler", it.handler],
    ["Queue", it.queue],
    ["Message id", h("code", it.message_id)],
  ]))),
];

function parked(it, read) {
  const group = links.poison({ error_type: it.error_type ?? "", handler: it.handler ?? "" });
  const again = it.former_names.length > 0;
  const headers = Object.entries(it.headers).map(([name, value]) => [name, header(name, typeof value === "string" ? value : JSON.stringify(value))]);
  return [
    heading(
      [h("h1", h("a.dim", { href: group }, "Poisoned"), " ", it.type ?? "message"), h("span.badge.bad", again ? "parked again" : "parked")],
      [again ? "It was sent back, and failed again " : "Failed ", ago(it.failed_at), `, after ${count(it.attempts, "attempt")}. `, freshness(read)],
      entryActions(it),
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
        ["Saga key", sagaLinks(it)],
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

const header = (name, text) =>
  text.length > LONG_HEADER
    ? h("details", { "data-key": name }, h("summary", h("code", `${text.slice(0, 40)}…`)), h("code.whole", text))
    : h("code.whole", text);

/** The end is what matters, so the outer frames are folded away. */
function traceback(text) {
  const lines = text.trimEnd().split("\n");
  const frames = (some) => h("pre.unwrapped", some.join("\n"));
  const start = Math.max(0, lines.findLastIndex((line, index) => index <= lines.length - LAST_LINES && line.startsWith("  File ")));
  const outer = start > 1 && h("div.padded", fold("Earlier lines", frames(lines.slice(0, start))));
  return card("Traceback", {}, outer, frames(lines.slice(outer ? start : 0)));
}
