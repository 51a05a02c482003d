// JSON that a person has typed. It travels as that text, since a JavaScript number would change its digits.

import { h } from "./dom.js";
import { isJson } from "./format.js";

const SPACE = /[ \t\r\n]*/y;
const STRING = /"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"/y;
const LITERAL = /-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null/y;

export const editor = (name, rows, text) => h("textarea", { name, rows, spellcheck: "false" }, text);

/** A field for the body of a `post`, which is left out if the text is blank. Throws unless it is JSON. */
export function json(name, text) {
  if (!text.trim()) return undefined;
  if (isJson(text)) return { verbatim: text };
  const [place, expected] = firstFault(text);
  const lines = text.slice(0, place).split("\n");
  throw new Error(`The ${name} is not JSON. At line ${lines.length}, column ${lines.at(-1).length + 1}, there should be ${expected}.`);
}

/** `JSON.parse` does not always say where it stopped. */
function firstFault(text) {
  let place = 0;
  function take(pattern) {
    pattern.lastIndex = place;
    if (!pattern.test(text)) return false;
    SPACE.lastIndex = pattern.lastIndex;
    SPACE.test(text);
    place = SPACE.lastIndex;
    return true;
  }
  function items(item, end, expected) {
    if (take(end)) return null;
    let fault;
    do fault = item();
    while (!fault && take(/,/y));
    return fault ?? (take(end) ? null : expected);
  }
  const member = () => (!take(STRING) ? "a name in double quotes" : take(/:/y) ? value() : "a colon");
  function value() {
    if (take(/{/y)) return items(member, /}/y, "a comma or a }");
    if (take(/\[/y)) return items(value, /]/y, "a comma or a ]");
    return take(STRING) || take(LITERAL) ? null : "a value, such as a number or one line of text in double quotes";
  }
  take(SPACE);
  const expected = value() ?? "nothing more";
  return [place, expected];
}
