// Building elements and updating them in place. Data only ever becomes text nodes or attribute values.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter(isPresent));
  return element;
}

/** Shows a message, or hides its element. An unchanged one is left alone, so a screen reader says it once. */
export function say(element, message) {
  element.hidden = !message;
  patch(element, [message]);
}

/**
 * Makes the children of `parent` look like `wanted`, keeping every node that it can: a node that is
 * replaced or moved loses its focus and selection. Nodes pair up by `data-id`, or else by tag and order.
 */
export function patch(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const name = identity(node);
    if (!spare.has(name)) spare.set(name, []);
    spare.get(name).push(node);
  }
  const nodes = wanted.filter(isPresent).map((child) => {
    const fresh = child instanceof Node ? child : new Text(child);
    const old = spare.get(identity(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const identity = (node) => `${node.nodeName} ${node.dataset?.id ?? ""}`;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    // Keep `open`, so that an update does not collapse a row that the user has expanded.
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
  return old;
}
