// Throttles queries of the history, which can be expensive for the proxy.

import { get } from "./api.js";

const PAUSE_FACTOR = 10; // a query is repeated only after this many times as long as it took
const MAX_PAUSE_MS = 30_000;

/** Queries one route of the admin API, and skips a query that repeats the last one too soon. */
export class Reader {
  #newest = 0;
  #answered = null;
  #pauseUntil = 0;

  constructor(path) {
    this.path = path;
  }

  /** Returns the reply, or null if the last reply is still fresh or a newer query has started. */
  async read(query, store) {
    const question = JSON.stringify([query, store.degraded]);
    const began = performance.now();
    if (question === this.#answered && began < this.#pauseUntil) return null;
    const turn = ++this.#newest;
    this.forget();
    const answer = await get(this.path, query);
    if (turn !== this.#newest) return null;
    this.#answered = answer.complete ? question : null;
    this.#pauseUntil = began + Math.min(PAUSE_FACTOR * (performance.now() - began), MAX_PAUSE_MS);
    return answer;
  }

  forget() {
    this.#answered = null;
  }
}
