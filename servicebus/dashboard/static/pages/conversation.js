// The messages around a saga, as a sequence diagram. Classes place each arrow, since styles may not be inline.

import { h } from "../lib/dom.js";
import { number, typeName, words } from "../lib/format.js";
import { card } from "../lib/parts.js";
import { links } from "../lib/routes.js";
import { toneOfFate } from "./messages.js";

/** With `narrate`, the engine's messages are put into words, from their bodies in the history's `entries`. */
export function conversation({ lanes, arrows, complete }, here, entries = [], narrate) {
  if (lanes.length < 2) return null;
  const bodies = new Map(entries.flatMap((it) => [[it.message_id, it.body], ...it.effects.map(({ id, body }) => [id, body])]));
  const label = ({ type, message_id, count }) => (count === 1 && narrate?.(type, bodies.get(message_id))) || typeName(type);
  const head = ({ name: text, saga, key }) => {
    const name = text.split(/(?<=\.)/).map((part) => [part, h("wbr")]);
    const isHere = saga === here.saga && key === here.key;
    return h(isHere ? "li.here" : "li", key !== null && !isHere ? h("a", { href: links.saga(saga, key) }, name) : name);
  };
  return card(
    "Conversation",
    { aside: !complete && h("small", "The latest and nearest messages only") },
    h(`div.sequence.lanes-${lanes.length}`,
      h("ul.lanes", lanes.map(head)),
      h("ol.arrows", arrows.map((it) => arrow(it, label(it), lanes))),
    ),
  );
}

function arrow({ source, target, state, at, count }, label, lanes) {
  const way = source === target ? "self" : source < target ? "rightwards" : "leftwards";
  const title = `From ${lanes[source].name} to ${lanes[target].name}, ${at}`;
  return h(`li.from-${Math.min(source, target)}.span-${Math.abs(target - source)}.${toneOfFate(state)}`, { title },
    h("p", h("span", h("strong", label), count > 1 && ` ×${number(count)}`, !["handled", "answered"].includes(state) && h("span.toned", ` ${words(state)}`))),
    h(`div.arrow.${way}`, { role: "img", "aria-label": title }),
  );
}
