// What the lists of keys and of clients share: paging, filters, and holding rows in place while they are in use.

import { html, patch } from "./dom.js";
import { exact } from "./format.js";

export const PAGE = 25;
const TYPING_MS = 200;

/** Tracks which page of a long list is shown, and draws its Previous and Next buttons. */
export class Pager {
  start = 0;

  constructor(element, onTurn) {
    this.element = element;
    element.addEventListener("click", ({ target }) => {
      if (!target.dataset.start || target.hasAttribute("aria-disabled")) return;
      this.start = Number(target.dataset.start);
      onTurn();
    });
  }

  /** Moves to the last page if the current one no longer exists. Returns whether it moved. */
  fit(total) {
    const before = this.start;
    this.start = Math.min(before, Math.floor(Math.max(total - 1, 0) / PAGE) * PAGE);
    return this.start !== before;
  }

  show(total) {
    const turn = (name, start) =>
      html("button", { "data-start": start, "aria-disabled": (start < 0 || start >= total) && "true" }, name);
    const range = `${exact(this.start + 1)} to ${exact(Math.min(this.start + PAGE, total))} of ${exact(total)}`;
    this.element.hidden = total <= PAGE;
    patch(this.element, [
      html("p", { class: "quiet" }, range),
      turn("Previous", this.start - PAGE),
      turn("Next", this.start + PAGE),
    ]);
  }
}

/** When a filter changes, goes back to the first page and calls `askAgain` once the typing has paused. */
export function onFilter(toolbar, pager, askAgain) {
  let timer;
  toolbar.addEventListener("input", ({ target }) => {
    pager.start = 0;
    clearTimeout(timer);
    timer = setTimeout(askAgain, target.type === "search" ? TYPING_MS : 0);
  });
}

// On a touch screen, :hover stays on after the finger lifts, so it is ignored there.
let isTouched = false;
for (const name of ["pointerdown", "pointermove"]) {
  document.addEventListener(name, ({ pointerType }) => (isTouched = pointerType === "touch"));
}

/** True if the pointer or the keyboard focus is on one of the list's rows. */
export const isInUse = (list) => list.querySelector(`${isTouched ? "" : "[data-id]:hover, "}:focus-visible`) !== null;

/** Runs `update`, and scrolls so that the row under the pointer stays there, whatever has grown above it. */
export function keepingStill(update) {
  const row = document.querySelector(".rows > li:hover");
  const before = row?.getBoundingClientRect().top;
  update();
  if (row?.isConnected) scrollBy(0, row.getBoundingClientRect().top - before);
}

/** Updates a list. While it is in use its rows do not shrink, since the page may have no room to scroll to make up. */
export function showRows(list, rows, nothing) {
  const heights = isInUse(list) ? new Map([...list.children].map((row) => [row, row.offsetHeight])) : new Map();
  patch(list, rows.length ? rows : [html("li", { class: "nothing" }, nothing)]);
  for (const [row, height] of heights) row.style.minHeight = `${height}px`;
}
