// The list behind one of the overview's figures.

import { ApiError, get, path, query } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, count, number } from "../lib/format.js";
import { badge, card, empty, heading, rowLink } from "../lib/parts.js";
import { links } from "../lib/routes.js";

const PAGE = 50;
// Each has a title, what it lists, and the words for an empty list.
const KINDS = {
  stuck: ["Stuck sagas", "A message to or from each of these is in the poison queue. Sagas that have ended are left out. The oldest is first.", "No parked message belongs to an open saga."],
  retrying: ["Being retried", "These messages failed, and will be tried again. The latest failure is first.", "No worker has noted a retry that is under way."],
  late: ["Late timeouts", "These timers fell due over 10 seconds ago. Check that a worker runs, keeps up, and has their handlers.", "No timer is over 10 seconds late."],
  stalled: ["Stalled", "The live workers say that these have made no progress for 30 seconds. The longest is first.", "No worker names a stall."],
  unconfirmed: [
    "Unconfirmed sends",
    "These sagas saved messages or timers over a minute ago, and nothing has recorded them as sent. They may have arrived, as when a worker is killed just after it sends. The next worker that can reach the broker sends them again, under the same ids.",
    "All that sagas saved over a minute ago is recorded as sent.",
  ],
};

export const troubleLink = (kind, offset) => path`#/trouble/${kind}` + query({ offset: offset || null });
export const troubleTitle = (kind) => KINDS[kind][0];
export const title = ({ names: [kind] }) => troubleTitle(kind);

export async function load({ names: [kind], filters }) {
  if (!Object.hasOwn(KINDS, kind)) throw new ApiError(404, "There is no such list.");
  const offset = Math.max(Number.parseInt(filters.offset) || 0, 0);
  const page = await get(path`trouble/${kind}`, { limit: PAGE, offset });
  // The list may have shrunk since its last page was opened.
  if (page.items.length || !offset) return { ...page, offset };
  return load({ names: [kind], filters: { offset: Math.floor((page.count - 1) / PAGE) * PAGE } });
}

export function render(page, { names: [kind] }) {
  const [name, meaning, none] = KINDS[kind];
  const unsure = page.problems.length + page.unknown.length > 0;
  return [
    heading(h("h1", name), meaning, h("a", { href: "#/" }, "Overview")),
    reasons("Some of it could not be read", "bad", page.problems),
    reasons("Some of it is not known", "warn", page.unknown),
    kind === "stuck" && page.more && h("p", "Only the latest failures were looked up. ", h("a", { href: links.poison() }, "The poison queue"), " has the rest."),
    page.items.length
      ? card("List", { aside: pager(kind, page) }, h("table.flowing.troubles", h("tbody", page.items.map(row))))
      : !unsure && !page.more && card("List", {}, empty("Nothing here", none)),
  ];
}

export const reasons = (title, tone, texts) => texts.length > 0 && card(title, { tone }, h("ul.items", texts.map((it) => h("li", it))));

const pager = (kind, { offset, items, count: all, more }) => [
  h("span.dim", `${number(offset + 1)} to ${number(offset + items.length)} of ${more ? "more than " : ""}${number(all)}`),
  offset > 0 && h("a", { href: troubleLink(kind, Math.max(offset - PAGE, 0)), "data-key": "back" }, "← Previous"),
  offset + PAGE < all && h("a", { href: troubleLink(kind, offset + PAGE), "data-key": "on" }, "Next →"),
];

const row = (it) =>
  h(
    "tr",
    { "data-key": `${it.saga} ${it.key} ${it.what}` },
    h("td", whose(it)),
    h(
      "td",
      h("p", it.entry ? h("a", { href: links.entry(it.entry) }, it.what) : it.what, it.messages > 1 && ` (${count(it.messages, "message")} in all)`),
      h("p.dim", it.detail),
    ),
    h("td.right", h("p", ago(it.since)), it.next_try && h("p.dim", "next try ", ago(it.next_try))),
  );

function whose({ saga, key, status, endpoint }) {
  if (saga === null || key === null) return h("span.dim", saga ?? endpoint ?? "–");
  // A saga whose first message has failed does not exist yet, and has no page.
  if (status === null) return [h("p", `${saga} ${key}`), h("small", "No such saga was found.")];
  return h("div.row", rowLink(links.saga(saga, key), `${saga} ${key}`), badge(status));
}
