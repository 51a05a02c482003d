// Where the user is. It is all in the URL's fragment, so links can be shared and the back button works.

import { path, query } from "./api.js";

export const links = {
  sagas: (filters = {}) => `#/sagas${query(filters)}`,
  saga: (saga, key) => path`#/sagas/${saga}/${key}`,
  poison: (filters = {}) => `#/poison${query(filters)}`,
  entry: (entry) => path`#/poison/${entry}`,
};

export function currentRoute() {
  const [, where, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [section, ...names] = where.split("/").map(decoded);
  return { hash: location.hash, section, names, filters: Object.fromEntries(new URLSearchParams(search)) };
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // Typed by hand, with a bare percent sign.
  }
}

export function go(link) {
  if (location.hash === link) return reload();
  history.pushState(null, "", link);
  dispatchEvent(new Event("went"));
}

/** Put another address in the place of a route that has nothing left to show, unless the user has moved on. */
export function redirect(route, link) {
  if (location.hash !== route.hash) return;
  history.replaceState(null, "", link);
  dispatchEvent(new Event("went"));
}

export const reload = () => dispatchEvent(new Event("reload"));
