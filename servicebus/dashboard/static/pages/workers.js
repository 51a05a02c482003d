// Each endpoint's workers, and how many messages they take.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, number } from "../lib/format.js";
import { card, heading, table } from "../lib/parts.js";
import { ratesCard } from "./rates.js";
import { troubleLink } from "./trouble.js";

const STATES = { live: ["live", "good"], silent: ["gone silent", "warn"], stopped: ["stopped", "plain"] };

export const title = () => "Workers";

export async function load() {
  const [workers, { queues }] = await Promise.all([get("workers"), get("overview")]);
  return { ...workers, queues };
}

export const render = ({ at, endpoints, queues }) => [
  heading(
    h("h1", "Workers"),
    "Each reports every 10 seconds. One that has gone silent was killed, hangs, or cannot write to its store. It is listed for an hour. Workers of the first release do not report.",
    h("a", { href: "#/" }, "Overview"),
  ),
  endpoints.map((it) => {
    const { depth } = queues.find((queue) => queue.name === it.endpoint);
    const queued = h("span.dim", `${depth === null ? "?" : number(depth)} queued`);
    return h(
      "div.halves",
      { "data-key": it.endpoint },
      card(`Workers of ${it.endpoint}`, { aside: queued }, whyUnknown(it), it.workers.length > 0 && list(it.workers)),
      ratesCard(`Messages of ${it.endpoint}`, [it], at),
    );
  }),
];

const whyUnknown = ({ problem, unknown }) => (problem ?? unknown) && h(problem ? "p.padded.problem" : "p.padded", problem ?? unknown);

const list = (workers) =>
  table(["Worker", "State", "In hand.right.wide", "Started.right.wide", "Last heard.right"], workers, (it) => it.id, (it) => [
    [h("p", `${it.host}, pid ${it.pid}`), it.state !== "stopped" && it.outage && h("p.problem", `It waits for a server: ${it.outage}`)],
    h(
      "div.row",
      h(`span.badge.${STATES[it.state][1]}`, STATES[it.state][0]),
      it.state === "live" && it.stalls.length > 0 && h("a.badge.bad", { href: troubleLink("stalled") }, "stalled work"),
    ),
    it.state === "live" ? number(it.in_hand) : h("span.dim", "–"),
    ago(it.started_at),
    ago(it.seen_at),
  ]);
