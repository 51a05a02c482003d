// The poison queue by error and handler, and the messages of a group or a search.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, count, number } from "../lib/format.js";
import { card, empty, field, heading, rowLink, table } from "../lib/parts.js";
import { go, links } from "../lib/routes.js";
import { groupActions, retryButton } from "./mending.js";
import { entryLink, freshness, retriesCard } from "./outcomes.js";

const PAGE = 50;
// The filters that the form has no field for.
const HIDDEN = { error_type: "Error type", handler: "Handler", saga_key: "Failed in saga", queue: "Queue", type: "Message type", failed_before: "Failed before", failed_after: "Failed after" };
const RELATIONS = { addressed_to: "addressed to it", sent_by: "sent by it", names_key: "by key alone" };

export const title = () => "Poison queue";

const isFiltered = (selection) => Object.keys(selection).length > 0;

export async function load({ filters: { offset, ...selection } }) {
  const { error_type, handler, ...search } = selection;
  const [grouped, listed, retried] = await Promise.all([
    get("poison/groups", selection),
    isFiltered(selection) ? list(selection, offset) : null,
    isFiltered(search) ? null : get("retries", { error_type, handler }),
  ]);
  return { grouped, listed, retries: retried?.retries ?? [] };
}

/** A page past the end gives way to the last one that has messages. */
async function list(selection, offset = 0) {
  const page = await get("poison", { ...selection, offset, limit: PAGE });
  const last = Math.floor((page.total - 1) / PAGE) * PAGE;
  return page.entries.length === 0 && last >= 0 && last < offset ? list(selection, last) : { ...page, offset: Number(offset) };
}

export function render({ grouped, listed, retries }, { filters: { offset, ...selection } }) {
  const { total, groups, unindexed } = grouped;
  const filtered = isFiltered(selection);
  const summary = [
    total > 0 && `${count(total, "message")} in ${count(groups.length, "group")}. `,
    unindexed > 0 && `The newest ${number(unindexed)} are not shown. `,
    freshness(grouped),
    filtered && h("a", { href: links.poison() }, "Show all groups"),
  ];
  const everything = filtered ? [selection, total, "All that match this search"] : [{ all: true }, total + unindexed, "The whole poison queue"];
  return [
    heading(h("h1", "Poison queue"), summary, groups.length > 1 && groupActions(groups, ...everything, "all")),
    (filtered || total > 0) && form(selection),
    chips(selection),
    h("section.card.flowing", total ? h("ul.items", groups.map((it) => group(it, selection))) : nothing(filtered)),
    listed?.total > 0 && messages(listed, selection),
    retries.length > 0 && retriesCard(retries),
  ];
}

function form(selection) {
  function onsubmit(event) {
    event.preventDefault();
    const typed = [...new FormData(event.target)].map(([name, value]) => [name, value.trim() ? value : null]);
    go(links.poison({ ...selection, ...Object.fromEntries(typed) }));
  }
  const input = (name, placeholder) => h("input", { name, placeholder, type: "search", value: selection[name], autocomplete: "off", spellcheck: "false" });
  return h(
    "form.filters.few",
    { role: "search", onsubmit },
    field("Error", input("error", "Part of its type or text")),
    field("Saga key", input("related_key", "The whole key")),
    h("button", "Filter"),
  );
}

function chips(selection) {
  const chip = (name) =>
    h("a.chip", { href: links.poison({ ...selection, [name]: null }), title: "Remove this filter", "data-key": name }, `${HIDDEN[name]}: ${selection[name] || "none"} ×`);
  const names = Object.keys(HIDDEN).filter((name) => name in selection);
  return names.length > 0 && h("div.row", { role: "group", "aria-label": "Filters", "data-key": "filters" }, names.map(chip));
}

function group(it, selection) {
  const own = { ...selection, error_type: it.error_type ?? "", handler: it.handler ?? "" };
  const [error, where] = [it.error_type ?? "Unknown error", it.handler ? ` in ${it.handler}` : ""];
  return h("li.group", { "data-key": links.poison(own) },
    h("strong.many", number(it.count)),
    h("div",
      rowLink(links.poison(own), h("strong", error), where),
      h("code.reason", it.reason),
      it.parked_again > 0 && h("span.badge.bad", `${number(it.parked_again)} parked again after a retry`),
      h("small", `${it.types.join(", ") || "No type"} on ${it.queues.join(", ") || "an unknown queue"} · first `, ago(it.first_failed_at), " · last ", ago(it.last_failed_at)),
    ),
    h("div.row", groupActions([it], own, it.count, error + where)),
  );
}

function messages({ total, entries, offset }, selection) {
  const page = (start, text) => h("a", { href: links.poison({ ...selection, offset: start > 0 ? start : null }) }, text);
  const paging = [
    offset > 0 && page(offset - PAGE, "← Older"),
    entries.length > 0 && h("span.dim", `${number(offset + 1)}–${number(offset + entries.length)} of ${number(total)}`),
    offset + PAGE < total && page(offset + PAGE, "Newer →"),
  ];
  const columns = ["Message", "Saga key", "Reason.wide", "Attempts.right.wide", "Failed.right", ".right"];
  return card("Messages", { aside: paging }, h("div.flowing", table(columns, entries, (it) => it.entry, (it) => [
    [rowLink(entryLink(it), it.type ?? "Unknown type"), it.former_names.length > 0 && h("small.below", "parked again")],
    sagaLinks(it),
    h("code.reason", it.reason),
    it.attempts,
    ago(it.failed_at),
    retryButton(it),
  ])));
}

export function sagaLinks({ sagas, saga_key: key }) {
  const related = sagas.map((it) =>
    h("div", h("a", { href: links.saga(it.saga, it.key), title: it.saga }, it.key), RELATIONS[it.relation] && h("small.below", RELATIONS[it.relation])),
  );
  if (key && !sagas.some((it) => it.key === key)) related.unshift(h("a", { href: links.sagas({ key }) }, key));
  return related.length > 0 && related;
}

const nothing = (filtered) =>
  filtered
    ? empty("No message matches", "Remove a filter to widen the search. A message that was retried or discarded is no longer here.")
    : empty("The poison queue is empty", "A message that fails for good waits here, with its error, for a person to mend it.");
