// Taking messages out of the poison queue: retry, edit and retry, or discard.

import { get, path, post } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { count, indented, number } from "../lib/format.js";
import { notify } from "../lib/notices.js";
import { action, field } from "../lib/parts.js";
import { reload } from "../lib/routes.js";
import { json } from "../lib/typed.js";
import { entryLink, watchRetry } from "./outcomes.js";

const POLL_MS = 250;
const WORDS = { retry: ["Retrying", "sent back"], discard: ["Discarding", "discarded"] };
const DOUBLE_CLICK = { ms: 2000, px: 8 };

// A retry takes its row away, and the next one slides under the pointer. A second click there is not meant for it.
let pointer = null;
let guarded = null;
const isNear = (event) => Math.hypot(event.clientX - guarded.x, event.clientY - guarded.y) < DOUBLE_CLICK.px;
addEventListener("pointermove", (event) => {
  if (guarded && !isNear(event)) guarded = null;
});
addEventListener("click", (event) => {
  pointer = event.detail > 0 ? { x: event.clientX, y: event.clientY } : null;
  if (pointer && guarded && isNear(event) && performance.now() < guarded.until) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });

export const retryButton = (entry, then = reload, kind = null) =>
  action(entry.told ? "Retry…" : "Retry", () => (entry.told ? askRetry(entry, then) : retry(entry, then)), kind);

async function retry(entry, then, edit = {}) {
  const guard = (guarded = pointer && { ...pointer, until: 0 });
  const job = await post(path`poison/${entry.entry}/retry`, edit);
  if (guard) guard.until = performance.now() + DOUBLE_CLICK.ms;
  report(job, then, entryLink(entry));
}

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
  action(`Retry ${which}…`, () => askJob("retry", { ...selection, ...(isWhole(groups, many) && noLaterThan(groups)) }, many, about, reload)),
  action(`Discard ${which}…`, () => askJob("discard", { ...selection, ...noLaterThan(groups) }, many, about, reload)),
];

const isWhole = (groups, many) => groups.reduce((sum, it) => sum + it.count, 0) === many;

/** So that a failure that nobody has seen is left alone. Other programs may park with no time. */
function noLaterThan(groups) {
  const times = groups.map((it) => it.last_failed_at);
  return times.every(Boolean) ? { failed_before: times.sort().at(-1) } : {};
}

function askEdit(it, then) {
  const { entry, type, body, reason, told } = it;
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
    submit({ body: typed }, confirmed) {
      json("body", typed); // It throws with the line of a mistake.
      return retry(it, then, { body: typed, strict: !confirmed });
    },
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

function report({ id, action: verb, done, kept, refusals, error, left_told, warnings }, then, link) {
  const text = `${count(done, "message")} ${WORDS[verb][1]}.`;
  if (error) notify("bad", `${text} Then it stopped: ${error}`);
  else if (kept) notify("warn", `${text} ${number(kept)} stayed. ${refusals[0]?.why ?? ""}`);
  else if (left_told) notify("warn", `${text} ${number(left_told)} stayed, because their sagas were told and may have moved on.`);
  else if (warnings.length) notify("warn", `${text} ${warnings[0]}`);
  else if (!done) notify("warn", "Nothing was found. Somebody else may have retried or discarded it.");
  else if (verb === "discard") notify("good", text, { stays: done > 1 }); // Nobody watches a long job to its end.
  if (done && verb === "retry") watchRetry(id, text, link);
  if (done) then();
  else reload();
}
