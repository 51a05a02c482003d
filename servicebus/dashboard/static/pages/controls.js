// The overview's pauses, limits and schedules, and what a person may do to them.

import { path, post } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { ago, count, duration, number } from "../lib/format.js";
import { notify } from "../lib/notices.js";
import { action, card, field, select } from "../lib/parts.js";
import { reload } from "../lib/routes.js";

const TONES = { open: "good", limiting: "warn", tripped: "bad", active: "good", paused: "warn", overdue: "bad", undeployed: "plain" };
const MISSED = { latest: "Of the ticks that it missed, the latest is sent.", all: "All the ticks that it missed are sent.", none: "The ticks that it missed are not sent." };
const MOST_TRIPPED = 3;

const each = (endpoints, name) => endpoints.flatMap((owner) => owner[name].map((it) => ({ ...it, endpoint: owner.endpoint })));
const state = (name) => h(`span.badge.${TONES[name]}`, name);
const signed = ({ actor, at, reason }) => h("p.dim", `Paused by ${actor}, `, ago(at), reason && `: ${reason}`);
const item = (it, head, ...rest) =>
  h("li", { "data-key": `${it.endpoint} ${it.kind} ${it.name}` }, h("div.row", h("strong", it.name), h("span.dim", it.endpoint), head), rest);

export function pausesCard(endpoints) {
  const pausable = endpoints.filter((it) => it.pausable);
  const pauses = each(endpoints, "pauses");
  const none = endpoints.some((it) => it.problem) ? "Not known." : "Nothing is paused.";
  const row = (it) =>
    item(
      it,
      [h("span.badge.warn", `${it.kind} paused`), h("span.end", action("Resume…", () => askResume(it)))],
      signed(it),
      it.kind === "endpoint" ? h("p", "Its messages stay in its queue.") : it.waiting !== null && h("p", `${count(it.waiting, "message")} waiting`),
    );
  return pausable.length > 0 && card(
    "Pauses",
    { aside: action("Pause…", () => askPause(pausable)), tone: pauses.length > 0 && "warn" },
    pauses.length ? h("ul.items", pauses.map(row)) : h("p.padded.dim", none),
  );
}

export function limitsCard(endpoints) {
  const limits = each(endpoints, "limits");
  const rule = (it) =>
    [
      it.rate && `${number(it.rate)} every ${duration(it.per_seconds)}`,
      it.concurrency && `${number(it.concurrency)} at once`,
      it.trip_after && `trips after ${count(it.trip_after, "failure")}`,
      it.keyed && "for each key",
    ].filter(Boolean).join(", ");
  const row = (it) =>
    item(
      it,
      [state(it.state), h("span.end", `${it.waiting === null ? "?" : number(it.waiting)}${it.more_waiting ? "+" : ""} waiting`)],
      h("p.dim", rule(it)),
      it.tripped.slice(0, MOST_TRIPPED).map((text) => h("p.problem", text)),
      it.tripped.length > MOST_TRIPPED && h("p.problem", "Other keys have tripped too."),
    );
  return limits.length > 0 && card("Limits", { tone: limits.some((it) => it.state === "tripped") && "bad" }, h("ul.items", limits.map(row)));
}

export function schedulesCard(endpoints) {
  const schedules = each(endpoints, "schedules");
  const buttons = (it) => [
    action("Run now…", () => askSchedule(it, "run", "Run", "It sends one extra tick now, and the others stay as they are.", "A tick is queued.")),
    it.status === "paused" && action("Resume…", () => askSchedule(it, "resume", "Resume", MISSED[it.missed], "The schedule is resumed.")),
    ["active", "overdue"].includes(it.status) &&
      action("Pause…", () => askSchedule(it, "pause", "Pause", "It sends no tick until you resume it.", "The schedule is paused.")),
  ];
  const row = (it) =>
    item(
      it,
      [state(it.status), h("div.row.end", buttons(it))],
      h("p.dim", it.when, it.last_tick && ["; last ", ago(it.last_tick)], it.next_tick && !it.pause && [it.status === "overdue" ? "; due " : "; next ", ago(it.next_tick)]),
      it.status === "undeployed" && h("p.dim", "No worker with this schedule has started."),
      it.pause && signed(it.pause),
      it.last_error && h("p.problem", `Its last tick could not be made: ${it.last_error}`),
    );
  return schedules.length > 0 && card("Schedules", {}, h("ul.items", schedules.map(row)));
}

const reason = () => field("Reason", h("input", { name: "reason", maxlength: 200, autocomplete: "off" }), "Optional. It is logged with your name.");

function askSchedule(it, verb, label, meaning, done) {
  ask({
    title: `${label} the schedule ${it.name}?`,
    content: [h("p", meaning), reason()],
    confirm: label,
    async submit(body) {
      await post(path`endpoints/${it.endpoint}/schedules/${it.name}/${verb}`, body);
      notify("good", done);
      reload();
    },
  });
}

function askPause(endpoints) {
  const targets = endpoints.flatMap(({ endpoint, types, handlers }) => [
    { endpoint, kind: "endpoint", name: endpoint },
    ...types.map((name) => ({ endpoint, kind: "type", name })),
    ...handlers.map((name) => ({ endpoint, kind: "handler", name })),
  ]);
  const label = (it) => (it.kind === "endpoint" ? `${it.endpoint}: everything` : `${it.endpoint}: ${it.kind} ${it.name}`);
  const choice = select("target", [["", "Choose…"], ...targets.map((it, index) => [index, label(it)])]);
  choice.required = true;
  ask({
    title: "Pause messages",
    content: [h("p", "They wait, and spend no attempt, until you resume. The pause outlives a restart."), field("What to pause", choice), reason()],
    confirm: "Pause",
    submit: ({ target, reason }) => change(targets[target], "pause", reason, "That was paused already."),
  });
}

const askResume = (it) =>
  ask({
    title: `Resume the ${it.kind} ${it.name}?`,
    content: [h("p", "The messages that have waited are then handled."), reason()],
    confirm: "Resume",
    submit: ({ reason }) => change(it, "resume", reason, "That was no longer paused."),
  });

async function change({ endpoint, kind, name }, verb, reason, already) {
  const { changed } = await post(path`endpoints/${endpoint}/${verb}`, { reason, ...(kind !== "endpoint" && { [kind]: name }) });
  notify(...(changed ? ["good", `The ${kind} ${name} is ${verb}d. Workers follow within two seconds.`] : ["warn", already]));
  reload();
}
