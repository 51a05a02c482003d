// Keyboard shortcuts. None of them changes anything.

import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { facts } from "./parts.js";
import { go, reload } from "./routes.js";

const SHORTCUTS = {
  "/": ["Find a saga by its key", find],
  "g o": ["Overview", () => go("#/")],
  "g s": ["Sagas", () => go("#/sagas")],
  "g p": ["Poison queue", () => go("#/poison")],
  j: ["Next row; Enter opens it", () => move(1)],
  k: ["Previous row", () => move(-1)],
  r: ["Refresh now", reload],
  p: ["Pause or resume live updates", () => document.getElementById("live").click()],
  "?": ["This list", showShortcuts],
};

export function listenForKeys() {
  let previous = "";
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (event.target.matches("input, textarea, select")) {
      if (event.key === "Escape") document.getElementById("page").focus({ preventScroll: true });
      return;
    }
    const shortcut = SHORTCUTS[`${previous} ${event.key}`] ?? SHORTCUTS[event.key];
    previous = event.key;
    if (shortcut) {
      event.preventDefault();
      shortcut[1]();
    }
  });
}

export function showShortcuts() {
  const pairs = Object.entries(SHORTCUTS).map(([keys, [meaning]]) => [keys, meaning]);
  pairs.push(["Esc", "Leave a field or a dialog"], ["Ctrl Enter", "Confirm a dialog"]);
  const keycaps = (keys) => h("span.row", keys.split(" ").map((key) => h("kbd", key)));
  ask({ title: "Keyboard shortcuts", content: facts(pairs.map(([keys, meaning]) => [keycaps(keys), meaning])) });
}

function find() {
  const input = document.querySelector("main [name=key]") ?? document.querySelector("#find input");
  input.focus();
  input.select();
}

function move(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  rows[Math.max(0, rows.indexOf(document.activeElement) + by)]?.focus();
}
