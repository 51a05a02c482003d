// A question over the page. It lies outside what live updates touch.

import { h } from "./dom.js";
import { notify } from "./notices.js";

/** A `submit` throws this to warn. The person may then change what they typed, or go on all the same. */
export class Doubt extends Error {}

/**
 * `submit` gets the fields' values, and whether a warning about these very values has been confirmed.
 * If it throws, the dialog stays, with the reason and all that was typed.
 */
export function ask({ title, content, confirm, destroys, submit }) {
  const problem = h("p.problem", { role: "alert" });
  const button = confirm && h(destroys ? "button.destroy" : "button.primary", confirm);
  const back = h("button", { type: "button", onclick: () => dialog.close() }, confirm ? "Back" : "Close");
  let state; // What the dialog last said: "failed", "warned", or "leaving" after an Escape or the browser's Back.

  function say(now, text = "") {
    state = now;
    problem.textContent = text;
    problem.classList.toggle("warn", now !== "failed");
    if (button) button.textContent = now === "warned" ? `${confirm.replace(/ anyway$/, "")} anyway` : confirm;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    try {
      await submit(Object.fromEntries(new FormData(form)), state === "warned");
      dialog.close();
    } catch (error) {
      if (dialog.open) say(error instanceof Doubt || error.code === "UNKNOWN_FIELDS" ? "warned" : "failed", error.message);
      else notify("bad", `${title}: ${error.message}`);
    } finally {
      button.ariaDisabled = null;
    }
  }

  function onkeydown(event) {
    if (button && event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) form.requestSubmit();
    if (event.key === "Escape") warnOfLoss(event, "Press Escape");
  }

  function warnOfLoss(event, how) {
    if (!isEdited(form) || (state === "leaving" && !event.repeat)) return;
    event.preventDefault();
    say("leaving", `What you typed would be lost. ${how} again to drop it.`);
  }

  const form = h("form.stack", { onsubmit }, h("h2", title), content, problem, h("div.row", h("span.end"), back, button));
  // The second click of a double click must not confirm a warning that nobody has read.
  if (button) button.onclick = (event) => event.detail < 2;
  const dialog = h("dialog", { "aria-label": title }, form);
  form.addEventListener("input", () => state !== "failed" && say(null));
  dialog.addEventListener("keydown", onkeydown);
  dialog.addEventListener("leave", (event) => warnOfLoss(event, "Go back"));
  dialog.addEventListener("close", () => {
    dialog.remove();
    // The browser gives the focus back to the button that asked, if that is still there.
    if (document.activeElement === document.body) document.getElementById("page").focus({ preventScroll: true });
  });
  document.body.append(dialog);
  dialog.showModal();
}

const isEdited = (form) => [...form.querySelectorAll("textarea, input")].some((it) => it.type.startsWith("text") && it.value !== it.defaultValue);
const openDialogs = () => [...document.querySelectorAll("dialog[open]")];

export const hasTypedText = () => openDialogs().some(isEdited);

/** A dialog with typed text objects the first time, and says why. */
export const mayLeave = () => openDialogs().every((it) => it.dispatchEvent(new Event("leave", { cancelable: true })));

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((it) => it.close());

/** One for each dialog, so that sending it again after a lost answer does nothing more. */
export const operationId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (it) => it.toString(36)).join("");
