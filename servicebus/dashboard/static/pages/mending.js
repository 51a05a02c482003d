// Taking messages out of the poison queue: retry, edit and retry, or discard.

import { get, path, post } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { count, indented, number } from "../lib/format.js";
import { notify } from "../lib/notices.js";
import { action, field } from "../lib/parts.js";
import { reload } from "../lib/routes.js";

const POLL_MS = 250;
const WORDS = { retry: ["Retrying", "sent back"], discard: ["Discarding", "discarded"] };

export const retryButton = (entry, then = reload, kind = null) =>
  action(entry.told ? "Retry…" : "Retry", () => (entry.told ? askRetry(entry, then) : retry(entry, then)), kind);

const retry = async (entry, then) => report(await post(path`poison/${entry.entry}/retry`, {}), then);

const toldWarning = ({ told }) =>
  told && h("p", `Saga ${told.saga} ${told.key} was told that this message failed, and may have moved on. Retry it only if that saga still wants it handled.`);

const askRetry = (entry, then) =>
  ask({ title: `Retry ${entry.type ?? entry.entry}?`, content: toldWarning(entry), confirm: "Retry anyway", destroys: true, submit: () => retry(entry, then) });

export const entryActions = (entry, then = reload) => [
  retryButton(entry, then, "primary"),
  action("Edit…", async () => askEdit(await get(path`poison/${entry.entry}`), then)),
  action("Discard…", () => askJob("discard", { entries: [entry.entry] }, 1, entry.type ?? entry.entry, then)),
];

/** `about` names the selection, for the question, and `groups` are those that it covers. */
export const groupActions = (groups, selection, many, about, which = "group") => [
  action(`Retry ${which}…`, () => askJob("retry", selection, many, about, reload)),
  action(`Discard ${which}…`, () => askJob("discard", { ...selection, ...noLaterThan(groups) }, many, about, reload)),
];

/** So that a failure that nobody has seen is not discarded. Other programs may park with no time. */
function noLaterThan(groups) {
  const times = groups.map((it) => it.last_failed_at);
  return times.every(Boolean) ? { failed_before: times.sort().at(-1) } : {};
}

function askEdit({ entry, type, body, reason, told }, then) {
  const text = body.encoding === "utf-8" ? indented(body.content) : "";
  const rows = Math.min(Math.max(text.split("\n").length + 1, 6), 18);
  ask({
    title: `Edit and retry ${type ?? entry}`,
    content: [
      h("code.reason", reason),
      toldWarning({ told }),
      field("Body", h("textarea", { name: "body", rows, required: true, spellcheck: "false" }, text), "It keeps its id and headers. The old body is not kept."),
    ],
    confirm: "Retry with this body",
    submit: async (edit) => report(await post(path`poison/${entry}/retry`, edit), then),
  });
}

function askJob(verb, selection, many, about, then) {
  const destroys = verb === "discard";
  const confirm = `${destroys ? "Discard" : "Retry"} ${count(many, "message")}`;
  ask({
    title: `${confirm}?`,
    content: [
      h("code", about),
      h(
        "p",
        destroys ? "What is discarded is gone for good, and a saga that waits for it stays stuck." : "Each goes back to the queue where it failed.",
        !selection.entries && (selection.failed_before ? " Any that fail from now on stay." : " Any more that match by then are included."),
      ),
      !destroys && h("label.check", h("input", { type: "checkbox", name: "told" }), "Also those whose saga was told of the failure, and may have moved on"),
    ],
    confirm,
    destroys,
    submit: async ({ told }) => void follow(await post(`poison/${verb}`, told ? { ...selection, include_told: true } : selection), then),
  });
}

async function follow(job, then) {
  const [text, bar] = [h("small"), h("progress", { "aria-label": "Progress" })];
  const notice = notify("busy", `${WORDS[job.action][0]}…`, { extra: [bar, text] });
  try {
    while (job.state === "running") {
      if (job.total) Object.assign(bar, { max: job.total, value: job.read });
      text.textContent = `${number(job.done)} ${WORDS[job.action][1]}`;
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      job = await get(path`jobs/${job.id}`);
    }
    report(job, then);
  } catch (error) {
    notify("bad", `Lost sight of the job, which may still be running. ${error.message}`);
  } finally {
    notice.remove();
  }
}

function report({ action: verb, done, kept, refusals, error, left_told, warnings }, then) {
  const text = `${count(done, "message")} ${WORDS[verb][1]}.`;
  if (error) notify("bad", `${text} Then it stopped: ${error}`);
  else if (kept) notify("warn", `${text} ${number(kept)} stayed. ${refusals[0]?.why ?? ""}`);
  else if (left_told) notify("warn", `${text} ${number(left_told)} stayed, because their sagas were told and may have moved on.`);
  else if (warnings.length) notify("warn", `${text} ${warnings[0]}`);
  else if (!done) notify("warn", "Nothing was found. Somebody else may have taken it, or be reading the queue.");
  else notify("good", text, { stays: done > 1 }); // Nobody watches a long job to its end.
  if (done) then();
  else reload();
}
