// One saga: why it is stuck, how it came here, and what it waits for.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, jsonBlock, moment, number, secondsSince, words } from "../lib/format.js";
import { STYLES, badge, card, facts, fold, heading, rowLink } from "../lib/parts.js";
import { links } from "../lib/routes.js";
import { workflowActions } from "./actions.js";
import { sagaActions } from "./calls.js";
import { entryActions } from "./mending.js";
import { timeline } from "./timeline.js";
import { narrate, workflowCards, workflowTrouble } from "./workflow.js";

const RELATIONS = { parent: "parent", child: "child", same_key: "same key", addressed: "request or reply" };

export const title = ({ names }) => names.join(" ");

export async function load({ names: [saga, key], filters: { before } }) {
  const route = path`instances/${saga}/${key}`;
  // A damaged history must not hide the saga.
  const [it, history] = await Promise.all([get(route), get(`${route}/history`, { before }).catch((error) => ({ error }))]);
  return { it, history };
}

export function render({ it, history }, { filters }) {
  const here = links.saga(it.saga, it.key);
  const paging = [
    history.next && h("a", { href: `${here}?before=${history.next}` }, "← Earlier"),
    filters.before && h("a", { href: here }, "Latest →"),
  ];
  return [
    heading(
      [h("h1", h("a.dim", { href: links.sagas({ saga: it.saga }) }, it.saga), " ", it.key), badge(it.status)],
      [STYLES[it.style] ?? it.style, it.created_at && [" · started ", ago(it.created_at), " · last change ", ago(it.updated_at)]],
      [sagaActions(it), workflowActions(it)],
    ),
    it.problem && card("Its record cannot be read", { tone: "bad" }, h("p.padded", it.problem)),
    it.compensation_error && card("An undo handler failed", { tone: "bad" }, h("code.padded", it.compensation_error)),
    poisoned(it),
    it.workflow && workflowTrouble(it),
    h(
      "div.columns",
      h(
        "div.stack",
        it.workflow && workflowCards(it.workflow),
        history.error ? card("Timeline", {}, h("p.padded.problem", history.error.message)) : timeline(history.entries, paging, it.style.startsWith("workflow") ? narrate : undefined),
      ),
      h("div.stack", !it.workflow && card("State", {}, jsonBlock(JSON.stringify(it.state))), scatters(it), pending(it, history), unsent(it), related(it), details(it)),
    ),
  ];
}

function poisoned({ saga, key, open, poisoned: page, poison_problem }) {
  if (!page) return card("The poison queue could not be read", { tone: "warn" }, h("p.padded", poison_problem));
  const { total, entries } = page;
  const own = entries.some((entry) => entry.saga === saga);
  const item = (entry) =>
    h("li", { "data-key": entry.entry }, h("div.heading",
      h("div",
        h("p", rowLink(links.entry(entry.entry), h("strong", entry.type ?? "Unknown type")), entry.handler && ` failed in ${entry.handler} `, h("span.dim", ago(entry.failed_at))),
        h("code.reason", entry.error_type && `${entry.error_type}: `, entry.reason),
      ),
      h("div.row", entryActions(entry)),
    ));
  const all = total > entries.length && h("a", { href: links.poison({ saga_key: key }) }, `All ${total}`);
  const title = own ? (open ? "Stuck on a poisoned message" : "A message for it is poisoned") : "A message with the same key is poisoned elsewhere";
  return total > 0 && card(title, { tone: own ? "bad" : "warn", aside: all }, h("ul.items", entries.map(item)));
}

function scatters({ scatters: open }) {
  const item = ({ name, requests, unanswered, unsent }) =>
    h("li", h("div.row", h("span", name), h("span.end.dim", `${number(unanswered)} of ${number(requests)} unanswered`, unsent > 0 && `, ${number(unsent)} not yet sent`)));
  return open.length > 0 && card("Open scatters", {}, h("ul.items", open.map(item)));
}

function pending({ timeouts, delayed }, { entries = [] }) {
  const typeOf = (id) => entries.flatMap((it) => it.effects).find((it) => it.id === id)?.type ?? "A message";
  const item = (id, name, due) =>
    h("li", { "data-key": id }, h("div.row", h("span", name), h(secondsSince(due) > 0 ? "span.end.bad.toned" : "span.end.dim", "due ", ago(due))));
  const items = [
    ...timeouts.map((it) => item(it.id, it.name ? `${it.type} (${it.name})` : it.type, it.due_at)),
    ...delayed.map((it) => item(it.id, `${typeOf(it.id)} (delayed)`, it.due_at)),
  ];
  return items.length > 0 && card("Pending timeouts", {}, h("ul.items", items));
}

function unsent({ unsent_effects: effects }) {
  const item = (it) =>
    h("li", { "data-key": it.id }, h("div.row", h("span", it.type, it.to && ` to ${it.to}`), h("span.end.dim", ago(it.created_at))), it.body && fold("Body", jsonBlock(it.body)));
  return effects.length > 0 && card("Unsent effects", {}, h("ul.items", effects.map(item)));
}

function related({ related: sagas }) {
  const item = ({ relation, saga, key, status }) =>
    h("li", { "data-key": links.saga(saga, key) }, h("div.row",
      status ? rowLink(links.saga(saga, key), `${saga} ${key}`) : `${saga} ${key}`,
      h("small", RELATIONS[relation] ?? words(relation)),
      h("span.end", status ? badge(status) : h("small", "not here")),
    ));
  return sagas.length > 0 && card("Related sagas", {}, h("ul.items", sagas.map(item)));
}

const details = (it) =>
  card("Details", {}, h("div.padded", facts([
    ["Endpoint", it.endpoint],
    ["Version", it.version],
    ["Definition", it.workflow && `version ${it.workflow.version}`],
    ["Payload", it.workflow?.payload],
    [it.workflow ? "Last escalation" : "Reason", it.reason],
    ["Result", it.result !== null && jsonBlock(JSON.stringify(it.result))],
    ["Started", it.created_at && moment(it.created_at)],
    ["Ended", it.closed_at && moment(it.closed_at)],
    ["Expires", it.expires_at && ago(it.expires_at)],
    ...it.links.map(({ name, value }) => [name, h("code", value)]),
  ])));
