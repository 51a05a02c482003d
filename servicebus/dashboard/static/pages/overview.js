// What needs attention, then how the messages, sagas and queues stand.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, count, duration, number, words } from "../lib/format.js";
import { STYLES, card, empty, heading, rowLink, table, toneOf } from "../lib/parts.js";
import { links } from "../lib/routes.js";
import { limitsCard, pausesCard, schedulesCard } from "./controls.js";
import { ratesCard } from "./rates.js";
import { reasons, troubleLink, troubleTitle } from "./trouble.js";

// On a busy bus, something is always a moment late.
const LATE_SECONDS = 10;
const TIMERS = { timeout: "Timeouts", delayed: "Delayed messages", command: "Worker commands" };
const WORKERS = "#/workers";

export const title = () => "Overview";

export async function load() {
  const [overview, trouble, workers, controls] = await Promise.all(["overview", "trouble", "workers", "controls"].map((it) => get(it)));
  return { ...overview, trouble, workers, controls: controls.endpoints };
}

export function render(overview) {
  const { queues, sagas, timeouts, waiting, trouble, workers, controls } = overview;
  const parts = [...queues, ...sagas, ...timeouts, waiting, ...workers.endpoints, ...controls];
  const problems = new Set([...parts.map((it) => it.problem), ...Object.values(trouble).flatMap((it) => it.problems)].filter(Boolean));
  return [
    heading(h("h1", "Overview")),
    reasons("Some figures could not be read", "bad", [...problems]),
    tiles(overview),
    h(
      "div.columns",
      h("div.stack", waitingCard(waiting), ratesCard("Messages", workers.endpoints, workers.at), sagaTypes(sagas.filter(isOwn)), schedulesCard(controls)),
      h("div.stack", pausesCard(controls), limitsCard(controls), queueCard(queues, workers.endpoints), timerCard(timeouts)),
    ),
  ];
}

// A workflow's steps are stored as sagas too, but its own row speaks for them.
const isOwn = (it) => it.style !== "workflow_step";

/** Null if a part is unknown: a zero would say that all is well. */
const sum = (parts, name) => (parts.some((it) => it[name] === null) ? null : parts.reduce((all, it) => all + it[name], 0));
const figure = (value) => (value === null ? "?" : number(value));

function tiles({ queues, sagas, timeouts, waiting, trouble, workers }) {
  const depth = (role) => sum(queues.filter((it) => it.role === role), "depth");
  const poisoned = depth("poison");
  const people = waiting.problem ? null : waiting.count;
  const late = Math.max(0, ...timeouts.map((it) => it.overdue_seconds));
  const listed = (kind, note, tone) => {
    const { count: many, more, problems, unknown } = trouble[kind];
    const unsure = problems.length + unknown.length > 0;
    const value = unsure && !many ? "?" : `${number(many)}${more || unsure ? "+" : ""}`;
    return tile(troubleTitle(kind), value, value === "?" ? "not known" : note, many && tone, troubleLink(kind));
  };
  return h(
    "div.tiles",
    tile("Poisoned", figure(poisoned), poisoned === 1 ? "message" : "messages", poisoned && "bad", links.poison()),
    listed("stuck", "by a parked message", "bad"),
    tile("Need a person", figure(people), people === 1 ? "workflow" : "workflows", people && "bad", links.sagas({ status: "manual_intervention" })),
    listed("stalled", "no progress for 30 s", "bad"),
    listed("late", late > LATE_SECONDS ? `the oldest by ${duration(late)}` : `over ${LATE_SECONDS} s late`, "bad"),
    listed("retrying", "with a next try", "warn"),
    listed("unconfirmed", "sagas, for over a minute", "warn"),
    workerTile(workers.endpoints),
    tile("Queued", figure(depth("endpoint")), "waiting for a worker", null, WORKERS),
    tile("Open sagas", figure(sum(sagas, "open")), `${figure(sum(sagas.filter(isOwn), "started_last_minute"))} started in the last min`, null, links.sagas({ status: "open" })),
  );
}

/** Workers of the first release do not report, so there is never a zero. */
function workerTile(endpoints) {
  const [live, silent] = ["live", "silent"].map((name) => endpoints.reduce((all, it) => all + it[name], 0));
  const unknown = endpoints.filter((it) => it.live === null).length;
  const blocked = endpoints.flatMap((it) => it.workers).filter((it) => it.state === "live" && it.outage).length;
  const notes = [
    blocked && `${number(blocked)} waiting for a server`,
    silent && `${number(silent)} gone silent`,
    unknown && (live ? `not known for ${count(unknown, "endpoint")}` : "not known: none reports"),
  ].filter(Boolean);
  return tile("Live workers", live ? number(live) : "?", notes.join(", ") || "reporting", blocked ? "bad" : silent && "warn", WORKERS);
}

const tile = (name, value, note, tone, href) =>
  h(`a.card.tile${tone ? `.${tone}.alarm` : ""}`, { href }, h("span", name), h("strong", value), h("small", note));

function sagaTypes(sagas) {
  if (!sagas.length) return card("Sagas", {}, empty("No sagas", "This bus includes no process, pure saga or workflow."));
  const statuses = ({ saga, by_status, problem }) =>
    Object.keys(by_status).length === 0
      ? h("span.dim", problem ? "unknown" : "none yet")
      : h("div.row", Object.entries(by_status).sort().map(([status, many]) =>
          h(`a.badge.${toneOf(status)}`, { href: links.sagas({ saga, status }), "data-key": status }, `${number(many)} ${words(status)}`),
        ));
  return card(
    "Sagas",
    {},
    table(["Type.roomy", "Style.wide", "By status", "Started / min.right.wide", "/ hour.right.wide"], sagas, (it) => it.saga, (it) => [
      rowLink(links.sagas({ saga: it.saga }), it.saga),
      h("span.dim", STYLES[it.style]),
      statuses(it),
      figure(it.started_last_minute),
      h("a", { href: links.sagas({ saga: it.saga, newer_than: 3600 }) }, figure(it.started_last_hour)),
    ]),
  );
}

function waitingCard({ count: many, items }) {
  const all = many > items.length && h("a", { href: links.sagas({ status: "manual_intervention" }) }, `All ${count(many, "workflow")}`);
  return items.length > 0 && card(
    "Workflows that need a person",
    { aside: all },
    table(["Key", "Workflow", "Last change.right"], items, (it) => links.saga(it.saga, it.key), (it) => [
      rowLink(links.saga(it.saga, it.key), it.key),
      it.saga,
      ago(it.updated_at),
    ]),
  );
}

function queueCard(queues, endpoints) {
  const live = (name) => figure(endpoints.find((it) => it.endpoint === name).live);
  return card("Queues", {}, table(["Queue", "Workers.right", "Depth.right"], queues, (it) => it.name, (it) => [
    rowLink(it.role === "poison" ? links.poison() : WORKERS, it.name),
    it.role === "poison" ? h("span.dim", "–") : live(it.name),
    figure(it.depth),
  ]));
}

const timerCard = (timers) =>
  timers.length > 0 &&
  card("Timers", {}, table(["Kind", "Endpoint", "Next due.right"], timers, (it) => `${it.endpoint} ${it.kind}`, (it) => [
    TIMERS[it.kind] ?? it.kind,
    h("span.dim", it.endpoint),
    it.overdue_seconds === null ? "?" : it.overdue_seconds > LATE_SECONDS ? h("a.bad.toned", { href: troubleLink("late") }, ago(it.next_due_at)) : ago(it.next_due_at),
  ]));
