// What became of a saga's messages and timers.

import { h } from "../lib/dom.js";
import { ago, typeName, words } from "../lib/format.js";
import { card, rowLink } from "../lib/parts.js";
import { links } from "../lib/routes.js";
import { entryActions } from "./mending.js";

const TONES = {
  good: ["handled", "answered"],
  warn: ["retrying", "postponed", "held", "sent_back", "due", "unknown"],
  bad: ["parked"],
};

export const toneOfFate = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
const fateBadge = (state) => h(`span.badge.${toneOfFate(state)}`, words(state));

export const fate = ({ state, text, entry, reached }) =>
  h("p.fate",
    fateBadge(state), " ", h("small", text), " ",
    entry && h("a", { href: links.entry(entry) }, "Open the entry"),
    reached && h("a", { href: links.saga(reached.saga, reached.key) }, "Open that saga"),
  );

export function poisoned({ key, open, poisoned: page, poison_problem, messages: { own_entries, earlier_entries } }) {
  if (!page) return card("The poison queue could not be read", { tone: "warn" }, h("p.padded", poison_problem));
  const among = (names) => page.entries.filter((it) => names.includes(it.entry));
  const [own, earlier] = [among(own_entries), among(earlier_entries)];
  const elsewhere = page.entries.filter((it) => !own.includes(it) && !earlier.includes(it));
  const aside = page.total > page.entries.length && h("a", { href: links.poison({ related_key: key }) }, `All ${page.total}`);
  const list = (title, tone, entries, note) =>
    entries.length > 0 && card(title, { tone, aside }, h("ul.items", entries.map(parkedEntry)), note && h("footer", h("small", note)));
  const stuck = open && own.some((it) => !it.told);
  return [
    list(stuck ? "Stuck on a poisoned message" : "One of its messages is poisoned", stuck || !open ? "bad" : "warn", own),
    list("Poisoned before this saga began", "plain", earlier, "An earlier saga may have had the key. A retry of a message that goes by the key alone reaches this one."),
    list("A message with the same key is poisoned elsewhere", "warn", elsewhere),
  ];
}

const parkedEntry = (entry) =>
  h("li", { "data-key": entry.entry }, h("div.heading",
    h("div",
      h("p",
        rowLink(links.entry(entry.entry), h("strong", typeName(entry.type) ?? "Unknown type")),
        entry.handler ? ` failed in ${entry.handler}` : " is parked",
        entry.queue && ` ${entry.handler ? "at" : "for"} ${entry.queue}`, " ",
        h("span.dim", ago(entry.failed_at), entry.told && " · its saga was told"),
      ),
      h("code.reason", entry.error_type && `${entry.error_type}: `, entry.reason),
    ),
    h("div.row", entryActions(entry)),
  ));

export function failing({ messages: { failing: all } }) {
  const item = (it) =>
    h("li", { "data-key": `${it.message_id} ${it.endpoint}` },
      h("div.row", h("strong", typeName(it.type)), fateBadge(it.state), h("small.end", it.next_try ? ["next try ", ago(it.next_try)] : ["as of ", ago(it.at)])),
      h("p", it.text),
    );
  return all.length > 0 && card("Messages that are held up", { tone: "warn" }, h("ul.items", all.map(item)));
}

export function timers({ messages: { timers: all } }) {
  const item = ({ id, kind, type, name, due_at, recurs, state, text }) =>
    h("li", { "data-key": id },
      h("div.row", h("span", typeName(type), name && ` (${name})`, kind === "delayed" && " (delayed)"), h("span.end.dim", "due ", ago(due_at))),
      recurs && h("small", recurs),
      state !== "scheduled" && fate({ state, text }),
    );
  return all.length > 0 && card("Pending timeouts", {}, h("ul.items", all.map(item)));
}
