// Messages by the minute. Each kind has a scale of its own, or one parked among thousands would not show.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { card, empty, fold, table } from "../lib/parts.js";

const MINUTE = 60_000;
const FEWEST_BARS = 15;
const SERIES = [["handled", "Handled", "busy"], ["retried", "Retried", "warn"], ["parked", "Parked", "bad"]];

export function ratesCard(title, endpoints, at) {
  const minutes = summed(endpoints, Date.parse(at));
  const known = minutes.filter((it) => it.known);
  if (!known.length) return card(title, {}, empty("Not known", "No worker has reported in the last hour."));
  const left = endpoints.filter((it) => !it.minutes.length).map((it) => it.endpoint);
  return card(
    title,
    { aside: h("span.dim", `last ${minutes.length} min`) },
    h(
      "div.padded",
      SERIES.map((series) => chart(series, minutes, known)),
      h("div.axis", h("small", clock(minutes[0].at)), h("small", "now")),
      known.length < minutes.length && h("small", "No worker reported in the grey minutes."),
      left.length > 0 && h("small", `This leaves out ${left.join(", ")}, where no worker has reported.`),
      fold(
        "As a table",
        table(["Minute", ...SERIES.map(([, label]) => `${label}.right`)], known.toReversed(), (it) => it.at, (it) => [
          clock(it.at),
          ...SERIES.map(([name]) => number(it[name])),
        ]),
      ),
    ),
  );
}

function summed(endpoints, now) {
  const byTime = Map.groupBy(endpoints.flatMap((it) => it.minutes), (it) => Date.parse(it.at));
  const last = now - (now % MINUTE);
  const length = Math.max(FEWEST_BARS, (last - Math.min(last, ...byTime.keys())) / MINUTE + 1);
  return Array.from({ length }, (_, index) => {
    const at = last - (length - 1 - index) * MINUTE;
    const totals = SERIES.map(([name]) => [name, (byTime.get(at) ?? []).reduce((all, it) => all + it[name], 0)]);
    return { at, known: byTime.has(at), ...Object.fromEntries(totals) };
  });
}

function chart([name, label, tone], minutes, known) {
  const values = known.map((it) => it[name]);
  const most = Math.max(...values);
  const summary = `${number(values.reduce((all, it) => all + it))} in all, at most ${number(most)} a minute`;
  function bar(it, index) {
    const height = it.known ? it[name] && Math.max((100 * it[name]) / most, 4) : 100;
    const tip = svg("title", {}, `${clock(it.at)}: ${it.known ? number(it[name]) : "not known"}`);
    return svg("rect", { x: index + 0.08, width: 0.84, y: 100 - height, height, class: it.known ? "" : "unknown" }, tip);
  }
  const frame = { viewBox: `0 0 ${minutes.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": `${label}: ${summary}` };
  return h(`div.chart.${tone}`, h("div.row", h("strong.toned", label), h("small", summary)), svg("svg", frame, ...minutes.map(bar)));
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const clock = (at) => new Date(at).toLocaleTimeString("sv", { timeStyle: "short" });
