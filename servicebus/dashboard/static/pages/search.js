// Finding sagas by key, type, status, age and searchable fields.

import { get, query } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, count, number, words } from "../lib/format.js";
import { badge, empty, field, heading, rowLink, select, table } from "../lib/parts.js";
import { go, links, redirect } from "../lib/routes.js";

const ENDINGS = ["completed", "failed", "compensated", "cancelled", "manually_closed", "erased"];
const SPANS = [[300, "5 minutes"], [3600, "an hour"], [86_400, "a day"], [604_800, "a week"]];
const AGES = [
  ...SPANS.map(([seconds, span]) => [`newer_than-${seconds}`, `Under ${span}`]),
  ...SPANS.map(([seconds, span]) => [`older_than-${seconds}`, `Over ${span}`]),
];

const PAGE = 50;
// Where the stores cannot count, or a page has no marker, rows have to be read from the first.
const MOST_READ = 1000;
const TOTAL_KEPT_MS = 10_000;

export const title = () => "Sagas";

// In the page's address, a field's filter is `where.tenant=acme`.
const WHERE = "where.";
const conditions = (filters) =>
  Object.entries(filters).flatMap(([name, value]) => (name.startsWith(WHERE) ? [[name.slice(WHERE.length), value]] : []));

const pageOf = (filters) => Math.max(Number.parseInt(filters.page) || 1, filters.after ? 2 : 1);
const pageLink = (filters, page, after) => links.sagas({ ...filters, page: page > 1 ? page : null, after });

export async function load(route) {
  const { filters } = route;
  const { key, saga, status, age, after } = filters;
  const [side, seconds] = age?.split("-") ?? [];
  const wanted = new URLSearchParams(query({ find: key, saga, status, [side]: seconds }));
  for (const [name, value] of conditions(filters)) wanted.append("where", `${name}=${value}`);
  const read = (more) => get(`instances?${new URLSearchParams([...wanted, ...Object.entries(more)])}`);
  const page = pageOf(filters);
  const [types, found] = await Promise.all([
    get("sagas"),
    // The form has to stay, so that a wrong value can be corrected.
    read(after ? { after } : { offset: (page - 1) * PAGE }).catch((error) => (error.status === 400 ? { items: [], refusal: error.message } : Promise.reject(error))),
  ]);
  if (found.refusal) return { types: types.items, ...found };
  if (page > 1 && !found.items.length) {
    const { total } = await read({ offset: MOST_READ - 1, limit: 1 });
    redirect(route, pageLink(filters, Math.min(page - 1, Math.ceil((total ?? MOST_READ) / PAGE)), null));
  }
  return { types: types.items, ...found, total: found.total ?? (await totalOf(wanted, read)) };
}

let counted = {};

/** Null if there are over `MOST_READ`. Counting costs more than a page does, so it is done less often. */
async function totalOf(wanted, read) {
  if (counted.search !== String(wanted) || performance.now() > counted.until) {
    const countable = [...wanted.keys()].every((it) => it === "saga" || it === "status");
    const { total } = await read(countable ? { count: true, limit: 1 } : { offset: MOST_READ - 1, limit: 1 });
    counted = { search: String(wanted), total, until: performance.now() + TOTAL_KEPT_MS };
  }
  return counted.total;
}

export function render({ types, items, next, total, second_keys, refusal }, { filters }) {
  const [first, back, further] = conditions(filters).length ? ["First", "← Previous", "Next →"] : ["Newest", "← Newer", "Older →"];
  const page = pageOf(filters);
  // The total may be some seconds older than the rows.
  const pages = next ? Math.max(Math.ceil(total / PAGE), page + 1) : page;
  const paging = (page > 1 || next) && [
    page > 2 && h("a", { href: pageLink(filters, 1, null), "data-key": "first" }, first),
    page > 1 && (page - 1) * PAGE <= MOST_READ && h("a", { href: pageLink(filters, page - 1, null), "data-key": "back" }, back),
    h("span.dim.end", `Page ${number(page)}`, total !== null && ` of ${number(pages)}`),
    next && h("a", { href: pageLink(filters, page + 1, next), "data-key": "further" }, further),
  ];
  const found = refusal ? empty("This search cannot be made", refusal) : items.length ? results(items, second_keys) : nothing(filters);
  return [
    heading(h("h1", "Sagas"), items.length > 0 && (total === null ? `Over ${number(MOST_READ)} sagas` : count(total, "saga"))),
    form(types, filters),
    h("section.card.flowing", found, paging && h("footer.row.paging", paging)),
  ];
}

function form(types, filters) {
  const { key, saga, status, age } = filters;
  function search(event) {
    event.preventDefault();
    // The server knows whether a key really has space around it.
    const typed = [...new FormData(event.currentTarget)].map(([name, value]) => [name, name.startsWith(WHERE) ? value.trim() : value]);
    go(links.sagas(Object.fromEntries(typed.filter(([, value]) => value))));
  }
  const open = types.flatMap((it) => it.open_statuses).filter((it) => !it.includes(":"));
  const statuses = [...new Set(["open", "paused", ...open, ...ENDINGS])].map((it) => [it, words(it)]);
  // A link may name a value that is not on offer, and the form must still show it.
  const choice = (name, options, chosen = "") => {
    const all = [["", "Any"], ...options];
    return select(name, all.some(([value]) => value === chosen) ? all : [...all, [chosen, words(chosen)]], chosen);
  };
  const offered = types.filter((it) => !saga || it.saga === saga).flatMap((it) => it.searchable);
  const fields = [...new Set([...offered, ...conditions(filters).map(([name]) => name)])].map((name) =>
    h("label", { "data-key": name }, name, h("input", { name: WHERE + name, type: "search", value: filters[WHERE + name], placeholder: "Equals", autocomplete: "off", spellcheck: "false" })),
  );
  return h(
    "form.filters",
    { role: "search", onsubmit: search, onchange: (event) => event.target.matches("select") && search(event) },
    field("Key", h("input", { name: "key", type: "search", value: key, placeholder: "A key, its start, or a second key", autocomplete: "off", spellcheck: "false" })),
    field("Type", choice("saga", types.map((it) => [it.saga, it.saga]), saga)),
    field("Status", choice("status", statuses, status)),
    field("Age", choice("age", AGES, age)),
    h("button.primary", "Search"),
    fields.length > 0 && h("div.fields", { role: "group", "aria-label": "Searchable fields" }, fields),
  );
}

const results = (items, secondKeys) =>
  table(["Key", "Type", "Status", "Started.right.wide", "Changed.right", "Next timeout.right.wide"], items, (it) => links.saga(it.saga, it.key), (it) => [
    [
      rowLink(links.saga(it.saga, it.key), it.key),
      secondKeys.filter(({ saga, key }) => saga === it.saga && key === it.key).map(({ name }) => h("small", ` found by its ${name}`)),
    ],
    it.saga,
    it.problem ? h("span.badge.bad", "unreadable") : badge(it.status),
    ago(it.created_at),
    ago(it.updated_at),
    ago(it.next_timeout_at),
  ]);

const nothing = (filters) =>
  Object.keys(filters).length
    ? empty("No saga matches", "It may not have started, or its record may have expired.", [
        filters.key && h("a", { href: links.poison({ related_key: filters.key.trim() }) }, "Look for this key in the poison queue"),
        h("a", { href: links.sagas() }, "Clear the filters"),
      ])
    : empty("No sagas yet", "One shows here as soon as a message starts it.");
