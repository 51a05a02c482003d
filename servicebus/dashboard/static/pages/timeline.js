// A saga's history, oldest first: each message in, the change it made, and what went out.

import { h } from "../lib/dom.js";
import { count, duration, jsonBlock, moment, number, typeName, words } from "../lib/format.js";
import { badge, card, empty, facts, fold, toneOf } from "../lib/parts.js";
import { fate } from "./messages.js";

const CHANGES_SHOWN = 8;
const EFFECTS_SHOWN = 10;
const QUIET_SHOWN = 3;
const VALUE_SHOWN = 160;

/**
 * `sent` says what became of the messages. `paging` has the links to other parts of a long history.
 * A workflow passes `narrate`, which puts the engine's messages into words.
 * Its changes are the engine's bookkeeping, so they are folded away.
 */
export function timeline(newestFirst, sent, paging, narrate) {
  const fates = Map.groupBy(sent, (it) => it.message_id);
  const instances = [...Map.groupBy(newestFirst.toReversed(), (it) => it.generation)];
  const reused = instances.some(([generation]) => generation > 1);
  const items = instances.map(([generation, entries]) => [
    reused && h("li.instance", { "data-key": `instance ${generation}` }, `Saga ${generation} with this key`, generation < instances.at(-1)[0] && ", which has ended"),
    runs(entries).map((run, place) => {
      const [first, ...rest] = run.map((index) => transition(entries[index], entries[index - 1], fates, narrate));
      if (run.length <= QUIET_SHOWN) return [first, rest];
      const summary = h("summary", `${number(rest.length)} more ${typeName(entries[run[0]].message_type)}, which changed nothing in its state`);
      return [first, h("li.plain", { "data-key": `run ${generation} ${place}` }, h("details", summary, h("ol.timeline", rest)))];
    }),
  ]);
  return card(
    "Timeline",
    { aside: paging },
    items.length
      ? h("ol.timeline", items)
      : empty("No history", "This saga keeps none, or another program wrote it."),
  );
}

/** Give the entries' places, with like messages that did nothing in one run. A scatter's replies would bury the rest. */
function runs(entries) {
  const isQuiet = (it) => it?.changes?.length === 0 && !it.effects.length && !it.error && it.attempt <= 1;
  const found = [];
  entries.forEach((it, index) => {
    const previous = entries[index - 1];
    if (isQuiet(it) && isQuiet(previous) && it.message_type === previous.message_type && it.status === previous.status) found.at(-1).push(index);
    else found.push([index]);
  });
  return found;
}

function transition(entry, previous, fates, narrate) {
  const gap = previous && Math.max(0, Date.parse(entry.at) - Date.parse(previous.at)) / 1000;
  return h(
    `li.${entry.error ? "bad" : toneOf(entry.status)}`,
    { "data-key": `${entry.generation} ${entry.version} ${entry.at}` },
    h(
      "div.row",
      h("h3", narrate?.(entry.message_type, entry.body) ?? typeName(entry.message_type)),
      !narrate && h("span.dim", "→ ", entry.handler),
      entry.status !== previous?.status && badge(entry.status),
      entry.attempt > 1 && h("span.badge.warn", `attempt ${entry.attempt}`),
      h("small.end", previous && `+${duration(gap)} · `, moment(entry.at)),
    ),
    facts([
      ["In", input(entry, narrate && entry.message_type)],
      ["Change", changes(entry.changes, narrate ? 0 : CHANGES_SHOWN)],
      ["Out", entry.effects.length > 0 && effects(entry.effects, fates, narrate)],
      ["Error", entry.error && h("code.bad.toned", entry.error)],
    ]),
    entry.trimmed && h("small", "This entry was too large to keep whole."),
  );
}

function input(entry, label) {
  const about = facts([
    ["Version", entry.version],
    ["Message id", entry.message_id && h("code", entry.message_id)],
    ...Object.entries(entry.headers).map(([name, value]) => [name, h("code", value)]),
  ]);
  return peek(h("code", label ?? cut(entry.body || "no body")), entry.body && jsonBlock(entry.body), about);
}

function effects(all, fates, narrate) {
  const one = (it) => [effect(it, narrate), fates.get(it.id)?.filter(({ state }) => state !== "scheduled").map(fate)];
  const rest = all.slice(EFFECTS_SHOWN);
  return [all.slice(0, EFFECTS_SHOWN).map(one), rest.length > 0 && fold(`${number(rest.length)} more`, rest.map(one))];
}

function effect({ id, kind, type, to, body, due_at }, narrate) {
  const line = [h("strong", narrate?.(type, body) ?? typeName(type)), h("span.dim", ` ${words(kind)}`, to && ` to ${to}`, due_at && [", due ", moment(due_at)])];
  return peek(line, body && jsonBlock(body), facts([["Id", h("code", id)]]));
}

function changes(all, shown) {
  if (all === null) return h("span.dim", "not kept");
  if (!all.length) return h("span.dim", "none");
  const rest = all.slice(shown);
  return [all.slice(0, shown).map(change), rest.length > 0 && fold(count(rest.length, shown ? "more change" : "change"), rest.map(change))];
}

function change({ path, kind, old, new: now }) {
  const value = (tag, it) => h(tag, { title: JSON.stringify(it) }, cut(JSON.stringify(it)));
  return h(
    "code.change",
    h("span.dim", [path].flat().join(".") || "state"),
    " ",
    kind !== "added" && value("del", old),
    kind === "changed" && " → ",
    kind !== "removed" && value("ins", now),
  );
}

const peek = (line, ...more) => h("details.peek", h("summary", line), h("div", more));
const cut = (text) => (text.length > VALUE_SHOWN ? `${text.slice(0, VALUE_SHOWN)}…` : text);
