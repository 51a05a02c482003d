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
  let state; // What the dialog last said: "failed", "warned", or "leaving" after an Escape.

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
    const edited = [...form.querySelectorAll("textarea")].some((it) => it.value !== it.defaultValue);
    if (event.key === "Escape" && edited && (state !== "leaving" || event.repeat)) {
      event.preventDefault();
      say("leaving", "What you typed would be lost. Press Escape again to drop it.");
    }
  }

  const form = h("form.stack", { onsubmit }, h("h2", title), content, problem, h("div.row", h("span.end"), back, button));
  // The second click of a double click must not confirm a warning that nobody has read.
  if (button) button.onclick = (event) => event.detail < 2;
  const dialog = h("dialog", { "aria-label": title }, form);
  form.addEventListener("input", () => state !== "failed" && say(null));
  dialog.addEventListener("keydown", onkeydown);
  dialog.addEventListener("close", () => {
    dialog.remove();
    // The browser gives the focus back to the button that asked, if that is still there.
    if (document.activeElement === document.body) document.getElementById("page").focus({ preventScroll: true });
  });
  document.body.append(dialog);
  dialog.showModal();
}

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((it) => it.close());

/** One for each dialog, so that sending it again after a lost answer does nothing more. */
export const operationId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (it) => it.toString(36)).join("");
