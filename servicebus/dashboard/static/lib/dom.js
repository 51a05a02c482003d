// Building and updating elements. Text only ever becomes a text node, so no message can become markup.

const EVENTS = ["onclick", "onsubmit", "onchange"];
// These attributes follow what the user did, so an update leaves them.
const USERS_OWN = ["open", "aria-disabled", "tabindex"];

/** `h("a.badge.good", {href}, "text")`. Children may nest in arrays; null and false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENTS.includes(name)) element[name] = value;
    else if (present(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity).filter(present)) element.append(child);
  return element;
}

const present = (value) => value !== null && value !== undefined && value !== false;

/**
 * Give `parent` these children, keeping the nodes that it already has where it can. So focus, selection,
 * open details and typed text outlive an update. Elements with a `data-key` are matched by it.
 */
export function patch(parent, children) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = children.map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  nodes.forEach((node, index) => {
    // Moving a node takes its focus away, so the others move around that one.
    if (node.parentNode === parent && node.contains(document.activeElement)) {
      while (parent.childNodes[index] !== node) parent.append(parent.childNodes[index]);
    } else if (parent.childNodes[index] !== node) {
      parent.insertBefore(node, parent.childNodes[index] ?? null);
    }
  });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (USERS_OWN.includes(name)) continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  for (const name of EVENTS) old[name] = fresh[name];
  patch(old, [...fresh.childNodes]);
  return old;
}
