// What became of the messages that were sent back from the poison queue.

import { get, query } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, count, duration } from "../lib/format.js";
import { notify } from "../lib/notices.js";
import { card } from "../lib/parts.js";
import { links } from "../lib/routes.js";

const STATES = {
  parked: ["parked again", "bad"],
  retrying: ["retrying", "warn"],
  held: ["held back", "warn"],
  postponed: ["postponed", "warn"],
  unknown: ["no news", "plain"],
  sent_back: ["sent back", "busy"],
  dropped: ["skipped", "warn"],
  discarded: ["discarded", "plain"],
  handled: ["handled", "good"],
};
const UNDER_WAY = ["retrying", "held", "postponed", "unknown", "sent_back"];
const WATCHED_MS = 20_000;
const POLL_MS = 700;
const LIVE_SECONDS = 5;

/** A link to an entry, which goes on leading to its message after a retry. */
export const entryLink = ({ entry, message_id, queue, handler }) =>
  links.entry(entry ?? message_id) + (message_id && queue ? query({ message_id, queue, handler }) : "");

export const stateBadge = (state) => h(`span.badge.${STATES[state][1]}`, STATES[state][0]);

export const freshness = ({ stale, age }) => [
  age > LIVE_SECONDS && h("span.badge.warn", `Not live: the queue was read ${duration(age)} ago`),
  stale && " Reading the queue…",
  " ",
];

export const retriesCard = (retries) => card("Recent retries", {}, h("ul.items", retries.map(retry)));

const retry = (it) =>
  h("li.retry", { "data-key": it.id },
    h("p", h("strong", `${count(it.sent, "message")} sent back`), it.user && ` by ${it.user}`, ", ", ago(it.at), ". ", it.summary),
    it.messages.filter((message) => it.sent === 1 || message.state !== "handled").map((message) =>
      h("p", stateBadge(message.state), " ", h("a", { href: entryLink(message) }, message.type ?? "Unknown type"), " ", h("small", message.summary)),
    ),
  );

/** Tell the person who asked how it goes. "Sent back" alone would pass for a success. */
export async function watchRetry(id, sentText, link = links.poison()) {
  const [outcome, more] = [h("p", "Waiting for the outcome…"), h("a", { href: link }, "Follow it")];
  const notice = notify("busy", sentText, { extra: [outcome, more] });
  for (const until = Date.now() + WATCHED_MS; notice.isConnected && Date.now() < until; ) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    const answer = await get("retries").catch(() => null);
    const it = answer?.retries.find((other) => other.id === id);
    if (!it?.followed) continue;
    const [worst] = it.messages;
    outcome.textContent = it.sent === 1 ? worst.summary : it.summary;
    if (it.sent === 1 && worst.message_id) replaceEarlier(notice, `${worst.message_id} ${worst.queue} ${worst.handler}`);
    notice.className = `notice ${STATES[worst.state][1]}`;
    if (!UNDER_WAY.some((state) => it.states[state])) break;
  }
  if (outcome.textContent.endsWith("…")) outcome.textContent = "There is no news of the outcome.";
  more.before(h("small.below", `As of ${new Date().toLocaleTimeString("sv")}.`));
}

/** "Parked again" must not stay on show once a later retry of that message has gone through. */
function replaceEarlier(notice, message) {
  notice.dataset.message = message;
  const same = [...document.querySelectorAll(".notice")].filter((it) => it.dataset.message === message);
  for (const earlier of same.slice(0, -1)) earlier.remove();
}
