// Finding sagas by key, type, status, age and searchable fields.

import { get, query } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, words } from "../lib/format.js";
import { badge, empty, field, heading, rowLink, select, table } from "../lib/parts.js";
import { go, links } from "../lib/routes.js";

const ENDINGS = ["completed", "failed", "compensated", "cancelled", "manually_closed", "erased"];
const SPANS = [[300, "5 minutes"], [3600, "an hour"], [86_400, "a day"], [604_800, "a week"]];
const AGES = [
  ...SPANS.map(([seconds, span]) => [`newer_than-${seconds}`, `Under ${span}`]),
  ...SPANS.map(([seconds, span]) => [`older_than-${seconds}`, `Over ${span}`]),
];

export const title = () => "Sagas";

// In the page's address, a field's filter is `where.tenant=acme`.
const WHERE = "where.";
const conditions = (filters) =>
  Object.entries(filters).flatMap(([name, value]) => (name.startsWith(WHERE) ? [[name.slice(WHERE.length), value]] : []));

export async function load({ filters }) {
  const { key, saga, status, age, after } = filters;
  const [side, seconds] = age?.split("-") ?? [];
  const wanted = { key_prefix: key, saga, status, after, [side]: seconds };
  const [types, found] = await Promise.all([get("sagas"), conditions(filters).length ? byFields(wanted, filters) : byAge(wanted)]);
  return { types: types.items, ...found };
}

async function byAge(wanted) {
  const { key_prefix: key, after } = wanted;
  const [found, exact] = await Promise.all([
    get("instances", wanted),
    // Order 42 may be far older than the many whose keys start with 42.
    key && !after ? get("instances", { ...wanted, key_prefix: null, key }) : { items: [] },
  ]);
  return { items: [...exact.items, ...found.items.filter((it) => it.key !== key)], next: found.next };
}

async function byFields(wanted, filters) {
  const asked = new URLSearchParams(query(wanted));
  for (const [name, value] of conditions(filters)) asked.append("where", `${name}=${value}`);
  try {
    return await get(`instances?${asked}`);
  } catch (error) {
    // The form has to stay, so that a wrong value can be corrected.
    if (error.status === 400) return { items: [], refusal: error.message };
    throw error;
  }
}

export function render({ types, items, next, refusal }, { filters }) {
  const [first, further] = conditions(filters).length ? ["← First", "Next →"] : ["← Newest", "Older →"];
  const paging = [
    filters.after && h("a", { href: links.sagas({ ...filters, after: null }) }, first),
    next && h("a.end", { href: links.sagas({ ...filters, after: next }) }, further),
  ];
  const found = refusal ? empty("This search cannot be made", refusal) : items.length ? results(items) : nothing(filters);
  return [
    heading(h("h1", "Sagas")),
    form(types, filters),
    h("section.card.flowing", found, paging.some(Boolean) && h("footer.row", paging)),
  ];
}

function form(types, filters) {
  const { key, saga, status, age } = filters;
  function search(event) {
    event.preventDefault();
    go(links.sagas(Object.fromEntries([...new FormData(event.currentTarget)].filter(([, value]) => value))));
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
    field("Key", h("input", { name: "key", type: "search", value: key, placeholder: "A key, or how it starts", autocomplete: "off", spellcheck: "false" })),
    field("Type", choice("saga", types.map((it) => [it.saga, it.saga]), saga)),
    field("Status", choice("status", statuses, status)),
    field("Age", choice("age", AGES, age)),
    h("button.primary", "Search"),
    fields.length > 0 && h("div.fields", { role: "group", "aria-label": "Searchable fields" }, fields),
  );
}

const results = (items) =>
  table(["Key", "Type", "Status", "Started.right.wide", "Changed.right", "Next timeout.right.wide"], items, (it) => links.saga(it.saga, it.key), (it) => [
    rowLink(links.saga(it.saga, it.key), it.key),
    it.saga,
    it.problem ? h("span.badge.bad", "unreadable") : badge(it.status),
    ago(it.created_at),
    ago(it.updated_at),
    ago(it.next_timeout_at),
  ]);

const nothing = (filters) =>
  Object.keys(filters).length
    ? empty("No saga matches", "It may not have started, or its record may have expired.", [
        filters.key && h("a", { href: links.poison({ saga_key: filters.key }) }, "Look for this key in the poison queue"),
        h("a", { href: links.sagas() }, "Clear the filters"),
      ])
    : empty("No sagas yet", "One shows here as soon as a message starts it.");
