// What a person may do to a saga: signal it, cancel it, or take one of a workflow's actions.

import { parse, path, post } from "../lib/api.js";
import { ask, operationId } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { isJson } from "../lib/format.js";
import { notify } from "../lib/notices.js";
import { action, field, select } from "../lib/parts.js";
import { reload } from "../lib/routes.js";

const WORKFLOW_ACTIONS = {
  settle: ["Settle", "Say what became of the current step. Look in the other system first: your word is as binding as its handler's."],
  retry_compensation: ["Retry compensation", "Makes one more attempt at the first step of the plan that is not yet undone."],
  retry_resolution: ["Ask again", "Starts a new round of polls about the current step."],
  close: ["Close", "Ends the workflow for good, claiming neither success nor rollback. Nothing more is undone."],
  pause: ["Pause", "Holds its results and timers, and sends nothing new, until you resume it."],
  resume: ["Resume", "Applies the results and timers that were held."],
};
const ANY_TIME = ["pause", "resume"];

export const sagaActions = (it) => [
  it.signals.map((signal) => action(`Signal ${signal.name}…`, () => askSignal(it, signal))),
  it.cancellable && action("Cancel…", () => askCancel(it)),
  workflowButtons(it, (name) => ANY_TIME.includes(name)),
];

/** Those for a workflow that waits for a person. */
export const remedies = (it) => workflowButtons(it, (name) => !ANY_TIME.includes(name));

const workflowButtons = (it, wanted) =>
  Object.entries(WORKFLOW_ACTIONS)
    .filter(([name]) => wanted(name) && it.workflow?.allowed_actions.includes(name))
    .map(([name, [label]]) => action(`${label}…`, () => askAction(it, name)));

async function send(it, call, body, done) {
  const answer = await post(`${path`instances/${it.saga}/${it.key}`}/${call}`, body);
  notify(...done(answer));
  reload();
}

const reason = (hint) => field("Reason", h("input", { name: "reason", required: true, maxlength: 512, autocomplete: "off" }), hint);
const editor = (name, rows, text) => h("textarea", { name, rows, spellcheck: "false" }, text);

function json(name, text) {
  if (!text.trim()) return undefined;
  if (!isJson(text)) throw new Error(`The ${name} is not JSON. Check its quotes and commas.`);
  return parse(text);
}

function askSignal(it, { name, fields }) {
  const idempotency_key = operationId();
  const blank = fields.length ? JSON.stringify(Object.fromEntries(fields.map((it) => [it, null])), null, 2) : "";
  ask({
    title: `Signal ${name} to ${it.saga} ${it.key}`,
    content: field("Payload", editor("payload", 8, blank), "As JSON. Leave it empty if the signal has none."),
    confirm: "Send the signal",
    submit: ({ payload }) =>
      send(it, "signal", { name, payload: json("payload", payload), idempotency_key }, () => ["good", `The signal ${name} was applied.`]),
  });
}

function askCancel(it) {
  ask({
    title: `Cancel ${it.saga} ${it.key}?`,
    content: [h("p", `It ends for good. ${it.cancel_handler ? `${it.cancel_handler} runs first.` : "No handler runs, so nothing is undone."}`), reason()],
    confirm: "Cancel the saga",
    destroys: true,
    submit: (body) =>
      send(it, "cancel", body, ({ applied }) => (applied ? ["good", "The saga is cancelled."] : ["warn", "The saga had already ended."])),
  });
}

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
