// What a person who is not signed in sees.

import { token } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { field } from "../lib/parts.js";
import { reload } from "../lib/routes.js";

/** Asks for the token that the dashboard was started with. */
export function login(refused) {
  function onsubmit(event) {
    event.preventDefault();
    token.set(event.target.token.value.trim());
    reload();
  }
  const input = h("input", {
    name: "token",
    type: "password",
    required: true,
    pattern: "[ -~]+",
    title: "A token is ASCII text.",
    autocomplete: "current-password",
  });
  return h(
    "form.card.stack.login",
    { onsubmit },
    h("h1", "Sign in"),
    field("Token", input, "The one that this dashboard was started with. It is kept until you close the tab."),
    h("p.problem", { role: "alert" }, refused && "That token was refused. Check it, and try again."),
    h("button.primary", "Sign in"),
  );
}

/** For a dashboard inside an application, whose own sign-in has lapsed. */
export const sessionEnded = ({ signInAt }, wasIn) =>
  h(
    "div.card.stack.login.ended",
    { role: "alert" },
    h("h1", wasIn ? "Your session has ended" : "Sign in first"),
    h("p", "Sign in to the application that hosts this dashboard, as someone who may use it. When you come back to this tab, it shows the page that you asked for."),
    h("div.row", h("a", { href: signInAt, target: "_blank" }, "Sign in, in a new tab"), h("button.end", { type: "button", onclick: reload }, "Try again")),
  );
