// An operator's actions on a workflow.

import { ask, operationId } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { action, field, select } from "../lib/parts.js";
import { editor, json } from "../lib/typed.js";
import { reason, send } from "./calls.js";

const WORKFLOW_ACTIONS = {
  settle: ["Settle", "Say what became of the step. Look in the other system first: your word is as binding as its handler's."],
  retry_compensation: ["Retry compensation", "Makes one more attempt at the first step of the plan that is not yet undone, and goes on with the rest."],
  retry_resolution: ["Ask again", "Starts a new round of polls about the step."],
  close: ["Close", "Ends the workflow, claiming neither success nor rollback. It starts nothing more, and what has not been undone stays so."],
  pause: ["Pause", "Holds its results and timers, and sends nothing new, until you resume it."],
  resume: ["Resume", "Applies the results and timers that were held."],
};
const ANY_TIME = ["pause", "resume"];
const FENCE = "The owner is told to start it no more, but may come to the command first, or be in the middle of it.";
const AFTERWARDS = {
  settle: `${FENCE} If it takes effect after you have said that it did not, the workflow calls a person, who can undo it. If you have done it by hand, it may be done twice, and a person is called at the end.`,
  close: `${FENCE} If it takes effect all the same, the workflow calls a person again.`,
};

/** Those that may be taken at any time. */
export const workflowActions = (it) => workflowButtons(it, (name) => ANY_TIME.includes(name));

/** Those for a workflow that waits for a person. */
export const remedies = (it) => workflowButtons(it, (name) => !ANY_TIME.includes(name));

const workflowButtons = (it, wanted) =>
  Object.keys(WORKFLOW_ACTIONS)
    .filter((name) => wanted(name) && it.workflow?.allowed_actions.includes(name))
    .map((name) => action(`${wording(it.workflow, name)[0]}…`, () => askAction(it, name)));

/** For an effect that came late, there has been no compensation to retry. */
function wording({ journal, attempts, current_step }, name) {
  if (name !== "retry_compensation" || attempts.some((it) => it.step === current_step && it.phase === "compensate")) return WORKFLOW_ACTIONS[name];
  const steps = journal.filter((it) => it.compensation !== "succeeded" && (it.forward === "succeeded" || it.step === current_step));
  const late = journal.some((it) => it.step === current_step && it.forward === "succeeded");
  return late ? ["Undo", `Undoes ${steps.map((it) => it.step).reverse().join(", then ")}.`] : WORKFLOW_ACTIONS[name];
}

function askAction(it, name) {
  const operation_id = operationId();
  const { current_step: step, revision, under_way } = it.workflow;
  // A running workflow must be possible to pause, however fast it moves.
  const seen = ANY_TIME.includes(name) ? {} : { step, revision };
  const [label, meaning] = wording(it.workflow, name);
  const verdict = select("verdict", [["", "Choose…"], ["succeeded", "It took effect"], ["rejected", "It did not, and never will: undo the rest"]]);
  verdict.required = true;
  ask({
    title: `${label}: ${it.saga} ${it.key}`,
    content: [
      h("p", meaning),
      AFTERWARDS[name] && under_way.length > 0 &&
        h("div.caution", { role: "note" }, under_way.map((each) => h("p", h("strong", each.warning))), h("p", AFTERWARDS[name])),
      name === "settle" && [
        field(`What became of ${step}?`, verdict),
        field("Output", editor("output", 3), "As JSON, if it took effect and later steps or its compensation need its output."),
      ],
      reason("It goes into the audit trail."),
    ],
    confirm: label,
    destroys: name === "close",
    submit: ({ output = "", ...rest }, warned) =>
      send(it, `actions/${name}`, { ...rest, ...seen, output: json("output", output), strict: !warned, operation_id }, () => ["good", `${label}: done.`]),
  });
}
