// The parts of a saga's page that only a workflow has.

import { h } from "../lib/dom.js";
import { count, isJson, moment, words } from "../lib/format.js";
import { badge, card, facts, fold, table, toneOf } from "../lib/parts.js";
import { remedies } from "./actions.js";

const WHY = {
  step_halted: "Its handler halted, and asks for a person to look.",
  compensation_halted: "The handler that undoes it halted.",
  resolution_halted: "The handler that asks what became of it halted.",
  deadline_exceeded: "The workflow's deadline passed.",
  resolution_budget_exhausted: "Time ran out before its outcome was known.",
  resolve_attempts_exhausted: "No poll found out its outcome.",
  cancel_attempts_exhausted: "No attempt to cancel it was confirmed.",
  compensation_attempts_exhausted: "No attempt to undo it succeeded.",
  unknown_not_allowed: "It is a local step, yet its outcome is unknown.",
  attempt_outcome_conflict: "One attempt gave two answers that contradict each other.",
  cross_phase_fact_conflict: "Its answers contradict each other.",
};

const MESSAGES = {
  "ServiceBus.Workflow.Start": () => "Start",
  "ServiceBus.Workflow.Timer": () => "Timer",
  "ServiceBus.Workflow.Command": ({ identity }) => identity && `${identity.phase} ${identity.step}`,
  "ServiceBus.Workflow.Result": ({ identity, status }) => identity && `${identity.phase} ${identity.step}: ${words(status)}`,
  // The case of its fields is the codec's choice.
  "ServiceBus.Workflow.Action": (body) => {
    const { action, actor } = Object.fromEntries(Object.entries(body).map(([name, it]) => [name.toLowerCase(), it]));
    return action && `${words(action)}, by ${actor}`;
  },
};

/** Undefined for a message that is not the engine's, or whose body was not kept. */
export const narrate = (type, body) => MESSAGES[type]?.(body && isJson(body) ? JSON.parse(body) : {});

export function workflowTrouble(it) {
  const { status, paused, current_step, failure_code, attempts, held_results } = it.workflow;
  const last = attempts.findLast((attempt) => attempt.step === current_step);
  return [
    paused && card("Paused", { tone: "warn" }, h("p.padded", `It holds ${count(held_results, "result")}, and sends nothing until it is resumed.`)),
    status === "manual_intervention" &&
      card("It needs a person", { tone: "bad" }, h("div.padded", h("div.heading",
        h("div",
          h("p", "Stopped at ", h("strong", current_step), ". ", WHY[failure_code] ?? words(failure_code ?? "")),
          facts([["Its answer", last?.reason && h("code", last.reason)], ["Effect id", last && h("code", last.target_effect_id)]]),
        ),
        h("div.row", remedies(it)),
      ))),
  ];
}

export const workflowCards = (workflow) => [steps(workflow), conflicts(workflow), auditTrail(workflow)];

function steps(workflow) {
  const { journal, plan, attempts, status, current_step } = workflow;
  const ended = ["completed", "compensated", "manually_closed"].includes(status);
  // If this bus lacks the instance's version, the journal still names the steps that were reached.
  const declared = workflow.steps.length ? workflow.steps : journal.map(({ step }) => ({ name: step }));
  const item = (step, index) => {
    const entry = journal.find((it) => it.step === step.name);
    const fact = (name) => entry && entry[name] !== "none" && badge(entry[name]);
    const traits = [step.owner, step.external && "external", step.compensable === false && "cannot be undone"];
    return h(
      `li.${toneOf(status)}`,
      { "aria-current": !ended && step.name === current_step && "step" },
      h("div", h("h3", h("span.dim", `${index + 1} `), step.name), h("small", traits.filter(Boolean).join(" · "))),
      facts([
        ["Execute", fact("forward") || h("span.dim", "not reached")],
        ["Cancel", fact("cancel")],
        ["Resolve", fact("resolution")],
        ["Undo", fact("compensation")],
        ["Reason", entry?.reason && h("code", entry.reason)],
        ["Output", entry?.output],
      ]),
    );
  };
  return card(
    "Steps",
    {},
    h("ol.steps", declared.map(item)),
    plan && h("footer", h("span.dim", "Plan: "), plan.length ? `undo ${plan.join(", then ")}.` : "there is nothing to undo."),
    h("footer", fold("Attempts", table(["Step", "Phase", "Outcome", "Sent.wide", "Effect id.wide"], attempts, (it) => `${it.step} ${it.phase} ${it.number}`, (it) => [
      it.step,
      `${it.phase} ${it.number}`,
      [badge(it.outcome ?? "pending"), " ", it.reason && h("code", it.reason)],
      moment(it.sent_at),
      h("code", it.target_effect_id),
    ]))),
  );
}

const conflicts = ({ conflicts: all }) =>
  all.length > 0 &&
  card("Contradicting answers", { tone: "warn" }, table(["Step", "Phase", "Kept", "Refused"], all, (it) => it.result_id, (it) => [
    it.step,
    `${it.phase} ${it.attempt}`,
    badge(it.kept),
    badge(it.refused),
  ]));

const auditTrail = ({ actions }) =>
  actions.length > 0 &&
  card("Audit trail", {}, h("ul.items", actions.map((it) =>
    h("li", h("div.row", h("strong", words(it.action)), it.verdict && badge(it.verdict), h("span.dim", "by ", it.actor), h("small.end", moment(it.at))), h("p", it.reason)),
  )));
