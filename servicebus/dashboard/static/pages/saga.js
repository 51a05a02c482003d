// One saga: why it is stuck, how it came here, and what it waits for.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, jsonBlock, moment, number, secondsSince, typeName, words } from "../lib/format.js";
import { STYLES, badge, card, facts, fold, heading, rowLink, toneOf } from "../lib/parts.js";
import { links } from "../lib/routes.js";
import { workflowActions } from "./actions.js";
import { sagaActions } from "./calls.js";
import { conversation } from "./conversation.js";
import { failing, poisoned, timers } from "./messages.js";
import { timeline } from "./timeline.js";
import { narrate, workflowCards, workflowTrouble } from "./workflow.js";

const RELATIONS = { parent: "parent", child: "child", same_key: "same key", addressed: "request or reply", receiver: "took its message", sender: "sent it a message" };
const USUAL_SECONDS = 10;
const MOST_SHOWN = 50;

export const title = ({ names }) => names.join(" ");

export async function load({ names: [saga, key], filters: { before } }) {
  const route = path`instances/${saga}/${key}`;
  // A damaged history must not hide the saga.
  const [it, history, earlier] = await Promise.all([
    get(route),
    get(`${route}/history`, { before }).catch((error) => ({ error })),
    before && get(`${route}/messages`, { before }).catch(() => null),
  ]);
  return { it, history, messages: earlier || it.messages };
}

export function render({ it, history, messages }, { filters }) {
  const here = links.saga(it.saga, it.key);
  const erased = it.status === "erased";
  const narrator = it.internal_messages ? narrate : undefined;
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
    summary(it),
    it.problem && card("Its record cannot be read", { tone: "bad" }, h("p.padded", it.problem)),
    it.compensation_error && card("An undo handler failed", { tone: "bad" }, h("code.padded", it.compensation_error)),
    poisoned(it),
    stalled(it),
    failing(it),
    it.workflow && workflowTrouble(it),
    h(
      "div.columns",
      h(
        "div.stack",
        it.workflow && workflowCards(it.workflow),
        history.error ? card("Timeline", {}, h("p.padded.problem", history.error.message)) : !erased && timeline(history.entries, [...messages.sent, ...messages.timeouts], paging, narrator),
        conversation(messages.conversation, it, history.entries, narrator),
        erased && details(it),
      ),
      h("div.stack", !it.workflow && !erased && card("State", {}, jsonBlock(JSON.stringify(it.state))), scatters(it), timers(it), unconfirmed(it), related(it), !erased && details(it)),
    ),
  ];
}

function summary({ waiting_for, status, closed_at, messages: { own_entries, failing: held, stalled_since } }) {
  if (status === "erased") {
    return h("p.waiting-for.plain", "It was erased on ", moment(closed_at), ". Nothing is left but what stops a repeated message from starting it again.");
  }
  return waiting_for && h(`p.waiting-for.${own_entries.length || stalled_since ? "bad" : held.length ? "warn" : toneOf(status)}`, waiting_for);
}

const stalled = ({ messages: { stalled_since } }) =>
  stalled_since &&
  card("Stalled", { tone: "bad", aside: h("a", { href: "#/workers" }, "Workers") },
    h("p.padded", "Its messages stopped making progress ", ago(stalled_since), ". Find what its handler waits for, or give the handler a ", h("code", "timeout"), "."),
  );

function scatters({ scatters: open }) {
  const item = ({ name, requests, unanswered, unsent }) =>
    h("li", h("div.row", h("span", name), h("span.end.dim", `${number(unanswered)} of ${number(requests)} unanswered`, unsent > 0 && `, ${number(unsent)} not yet sent`)));
  return open.length > 0 && card("Open scatters", {}, h("ul.items", open.map(item)));
}

/** Workers record a send a few seconds late, so only effects that are older, with no news of them, are a sign. */
function unconfirmed({ unsent_effects, messages: { sent } }) {
  const arrived = new Set(sent.filter((it) => it.state !== "saved").map((it) => it.message_id));
  const effects = unsent_effects.filter((it) => !arrived.has(it.id) && secondsSince(it.created_at) > USUAL_SECONDS);
  const item = (it) =>
    h("li", { "data-key": it.id }, h("div.row", h("span", typeName(it.type), it.to && ` to ${it.to}`), h("span.end.dim", "saved ", ago(it.created_at))), it.body && fold("Body", jsonBlock(it.body)));
  const note = "They may have gone already. A worker sends them again, with the same ids.";
  return effects.length > 0 && card("Not known to be sent", {}, h("ul.items", effects.slice(0, MOST_SHOWN).map(item)), h("footer", h("small", note)));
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
    ["Version", it.status !== "erased" && it.version],
    ["Definition", it.workflow && `version ${it.workflow.version}`],
    ["Payload", it.workflow?.payload],
    [it.workflow ? "Last escalation" : "Reason", it.reason],
    ["Result", it.result !== null && jsonBlock(JSON.stringify(it.result))],
    ["Started", it.created_at && moment(it.created_at)],
    [it.status === "erased" ? "Erased" : "Ended", it.closed_at && moment(it.closed_at)],
    ["Expires", it.expires_at && ago(it.expires_at)],
    ...it.links.map(({ name, value }) => [name, h("code", value)]),
  ])));
