// Live updates: one request at a time, and none while the tab is hidden.

const EVERY_MS = 2000;
// A store that is slow to answer is asked less often.
const REST_PER_MS_WAITED = 4;
const LONGEST_REST_MS = 30_000;
// A row must not slide from under the pointer, or from under the keyboard's focus.
const IN_USE = ".flowing :is(tbody, .items):is(:hover, :has(:focus-visible))";

const button = document.getElementById("live");
const found = (selector) => document.querySelector(selector) !== null;
let paused = false;

function liveness() {
  if (paused) return ["Paused", "plain"];
  if (found("#stale:not([hidden]), .outage")) return ["Trying", "warn"];
  return found(IN_USE) ? ["Held", "plain"] : ["Live", "good"];
}

export function showLiveness() {
  const [text, tone] = liveness();
  button.textContent = text;
  button.className = `quiet ${tone}`;
}

export async function keepLive(refresh) {
  button.onclick = () => {
    paused = !paused;
    showLiveness();
    if (!paused) refresh();
  };
  for (let rest = EVERY_MS; ; ) {
    await new Promise((resolve) => setTimeout(resolve, rest));
    showLiveness();
    const began = performance.now();
    if (!paused && !document.hidden && !found(`${IN_USE}, .signed-out`)) await refresh();
    rest = Math.min(Math.max(EVERY_MS, REST_PER_MS_WAITED * (performance.now() - began)), LONGEST_REST_MS);
  }
}
