// An operator's actions on a workflow.

import { ask, operationId } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { action, field, select } from "../lib/parts.js";
import { editor, json, reason, send } from "./calls.js";

const WORKFLOW_ACTIONS = {
  settle: ["Settle", "Say what became of the current step. Look in the other system first: your word is as binding as its handler's."],
  retry_compensation: ["Retry compensation", "Makes one more attempt at the first step of the plan that is not yet undone."],
  retry_resolution: ["Ask again", "Starts a new round of polls about the current step."],
  close: ["Close", "Ends the workflow for good, claiming neither success nor rollback. Nothing more is undone."],
  pause: ["Pause", "Holds its results and timers, and sends nothing new, until you resume it."],
  resume: ["Resume", "Applies the results and timers that were held."],
};
const ANY_TIME = ["pause", "resume"];

/** Those that may be taken at any time. */
export const workflowActions = (it) => workflowButtons(it, (name) => ANY_TIME.includes(name));

/** Those for a workflow that waits for a person. */
export const remedies = (it) => workflowButtons(it, (name) => !ANY_TIME.includes(name));

const workflowButtons = (it, wanted) =>
  Object.entries(WORKFLOW_ACTIONS)
    .filter(([name]) => wanted(name) && it.workflow?.allowed_actions.includes(name))
    .map(([name, [label]]) => action(`${label}…`, () => askAction(it, name)));

function askAction(it, name) {
  const operation_id = operationId();
  const [label, meaning] = WORKFLOW_ACTIONS[name];
  const verdict = select("verdict", [["", "Choose…"], ["succeeded", "It took effect: go on"], ["rejected", "It did not, and never will: undo the rest"]]);
  verdict.required = true;
  ask({
    title: `${label}: ${it.saga} ${it.key}`,
    content: [
      h("p", meaning),
      name === "settle" && [
        field(`What became of ${it.workflow.current_step}?`, verdict),
        field("Output", editor("output", 3), "As JSON, if it took effect and later steps need its output."),
      ],
      reason("It goes into the audit trail."),
    ],
    confirm: label,
    destroys: name === "close",
    submit: ({ output = "", ...rest }) =>
      send(it, `actions/${name}`, { ...rest, output: json("output", output), operation_id }, () => ["good", `${label}: done.`]),
  });
}
