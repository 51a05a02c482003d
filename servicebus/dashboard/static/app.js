// Shows the page that the URL names, and keeps it fresh.
// A page is a module with `title(route)`, `load(route)` and `render(data, route)`, and may set `live = false`.

import { SessionEnded, get, session, token } from "./lib/api.js";
import { closeDialogs, hasTypedText, mayLeave } from "./lib/dialog.js";
import { h, patch } from "./lib/dom.js";
import { listenForKeys, showShortcuts } from "./lib/keys.js";
import { keepLive, showLiveness } from "./lib/live.js";
import { empty } from "./lib/parts.js";
import { currentRoute, go, links, reload } from "./lib/routes.js";
import * as entry from "./pages/entry.js";
import { login, sessionEnded } from "./pages/login.js";
import * as overview from "./pages/overview.js";
import * as poison from "./pages/poison.js";
import * as saga from "./pages/saga.js";
import * as search from "./pages/search.js";
import * as trouble from "./pages/trouble.js";
import * as workers from "./pages/workers.js";

const PAGES = { "/0": overview, "sagas/0": search, "sagas/2": saga, "poison/0": poison, "poison/1": entry, "trouble/1": trouble, "workers/0": workers };
const MISSING = {
  title: () => "No such page",
  load: () => null,
  render: () => failure("No such page", "Check the address.", h("a", { href: "#/" }, "Go to the overview")),
};

const byId = (id) => document.getElementById(id);
const main = byId("page");
const failure = (...parts) => h("div.card", { role: "alert", "data-key": "failure" }, empty(...parts));

let visit; // The route, its page, and when that was last drawn.
let newest = 0;

function navigate(event) {
  closeDialogs();
  const route = currentRoute();
  const page = PAGES[`${route.section}/${route.names.length}`] ?? MISSING;
  // A form that has changed the URL stays, with its focus.
  if (event?.type !== "went" || page !== visit.page || !document.activeElement.matches("main form *")) {
    main.replaceChildren(h("p.loading", "Loading…"));
    if (visit) main.focus({ preventScroll: true });
  }
  visit = { route, page, drawnAt: null };
  byId("stale").hidden = true;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.section === route.section ? "page" : null;
  }
  refresh();
}

async function refresh() {
  const turn = ++newest;
  const { route, page } = visit;
  try {
    if (!session.endpoint) await describe();
    const data = await page.load(route);
    if (turn !== newest) return;
    document.title = `${page.title(route)} · ${session.endpoint}`;
    draw(page.render(data, route));
    visit.drawnAt = new Date();
  } catch (error) {
    if (turn === newest) report(error);
  }
  showLiveness();
}

function draw(content) {
  const around = [document.activeElement.closest("main .card"), document.activeElement.closest("main")];
  patch(main, [h("div.stack", content)]);
  // An action often takes its own button away. The keyboard then goes on from the card that held it.
  const nearest = document.activeElement === document.body && around.find((it) => it?.isConnected);
  if (nearest) Object.assign(nearest, { tabIndex: -1 }).focus({ preventScroll: true });
  byId("stale").hidden = true;
}

function report(error) {
  if (error.status === undefined) console.error(error);
  if (error instanceof SessionEnded) {
    signOut();
    draw(sessionEnded(error, "user" in session));
  } else if (error.status === 401) {
    signOut();
    draw(login(token.get() !== null));
    token.forget();
    main.querySelector("input").select();
  } else if (error.status === 404) {
    draw(failure("Not found", error.message, h("a", { href: `#/${visit.route.section}` }, "Go to the list")));
  } else if (visit.drawnAt) {
    // What was last known is worth more than an error page.
    const text = `${error.message} This page is as it was at ${visit.drawnAt.toLocaleTimeString("sv")}.`;
    patch(byId("stale"), [new Text(text)]);
    byId("stale").hidden = false;
  } else {
    draw(h("div.outage", failure("This page could not be loaded", error.message, h("button", { onclick: reload }, "Try again"))));
  }
}

function signOut() {
  delete session.endpoint;
  visit.drawnAt = null;
  document.body.classList.add("signed-out");
}

async function describe() {
  Object.assign(session, await get("describe"));
  document.body.classList.remove("signed-out");
  byId("endpoint").textContent = session.endpoint;
  byId("read-only").hidden = !session.read_only;
  byId("sign-out").hidden = !token.get();
}

byId("skip").onclick = () => main.focus();
byId("help").onclick = showShortcuts;
byId("sign-out").onclick = () => {
  token.forget();
  location.reload();
};
byId("find").onsubmit = (event) => {
  event.preventDefault();
  go(links.sagas({ key: event.target.key.value || null }));
  event.target.reset();
};
// The browser's Back cannot be refused, so the address is put back.
addEventListener("hashchange", (event) => (mayLeave() ? navigate(event) : history.pushState(null, "", event.oldURL)));
addEventListener("beforeunload", (event) => hasTypedText() && event.preventDefault());
addEventListener("went", navigate);
addEventListener("reload", refresh);
// The person may have signed in elsewhere meanwhile.
addEventListener("focus", () => main.querySelector(".ended") && refresh());
listenForKeys();
navigate();
keepLive(() => (visit.page.live === false && visit.drawnAt ? null : refresh()));
