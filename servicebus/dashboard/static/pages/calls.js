// What a person may do to a saga: signal it or cancel it.

import { path, post } from "../lib/api.js";
import { Doubt, ask, operationId } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { notify } from "../lib/notices.js";
import { action, field } from "../lib/parts.js";
import { reload } from "../lib/routes.js";
import { editor, json } from "../lib/typed.js";

export const sagaActions = (it) => [
  it.signals.map((signal) => action(`Signal ${signal.name}…`, () => askSignal(it, signal))),
  it.cancellable && action("Cancel…", () => askCancel(it)),
];

export async function send(it, call, body, done) {
  const answer = await post(`${path`instances/${it.saga}/${it.key}`}/${call}`, body);
  notify(...done(answer));
  reload();
}

export const reason = (hint) => field("Reason", h("input", { name: "reason", required: true, maxlength: 512, autocomplete: "off" }), hint);
export { editor, json };

function askSignal(it, { name, fields }) {
  let idempotency_key = operationId();
  let repeated = false;
  const blank = fields.length ? JSON.stringify(Object.fromEntries(fields.map((it) => [it, null])), null, 2) : "";

  async function submit({ payload }, confirmed) {
    // The person has read that an earlier payload went through, and wants this one as well.
    if (confirmed && repeated) idempotency_key = operationId();
    repeated = false;
    await send(it, "signal", { name, payload: json("payload", payload), idempotency_key, strict: !confirmed }, ({ applied, repeat, warnings }) => {
      if (applied) return ["good", `The signal ${name} was applied.`];
      if (repeat === "same_payload") return ["good", `The signal ${name} had already been applied, with this payload.`];
      repeated = true;
      reload();
      throw new Doubt(`${warnings.at(-1)} Sending this one now gives the saga a second signal.`);
    });
  }

  ask({
    title: `Signal ${name} to ${it.saga} ${it.key}`,
    content: field("Payload", editor("payload", 8, blank), "As JSON. Leave it empty if the signal has none."),
    confirm: "Send the signal",
    submit,
  });
}

function askCancel(it) {
  ask({
    title: `Cancel ${it.saga} ${it.key}?`,
    content: [
      h("p", `It ends for good. ${it.cancel_handler ? `${it.cancel_handler} runs first.` : "No handler runs, so nothing is undone."}`),
      h("p", "Its timeouts end with it. Messages that it has already sent or scheduled still leave."),
      reason(),
    ],
    confirm: "Cancel the saga",
    destroys: true,
    submit: (body) =>
      send(it, "cancel", body, ({ applied }) => (applied ? ["good", "The saga is cancelled."] : ["warn", "The saga had already ended."])),
  });
}
