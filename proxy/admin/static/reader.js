// Reading the history, which can be a lot of work for the proxy.

import { get } from "./api.js";

const REST = 10; // times as long as a question took, before it is asked again
const LONGEST_REST_MS = 30_000;

/** Asks one route of the admin API. */
export class Reader {
  #newest = 0;
  #answered = null;
  #restUntil = 0;

  constructor(path) {
    this.path = path;
  }

  /** Null if the last answer still stands, or if a later question has overtaken this one. */
  async read(query, store) {
    const question = JSON.stringify([query, store.degraded]);
    const began = performance.now();
    if (question === this.#answered && began < this.#restUntil) return null;
    const turn = ++this.#newest;
    this.forget();
    const answer = await get(this.path, query);
    if (turn !== this.#newest) return null;
    this.#answered = answer.complete ? question : null;
    this.#restUntil = began + Math.min(REST * (performance.now() - began), LONGEST_REST_MS);
    return answer;
  }

  forget() {
    this.#answered = null;
  }
}
