// The API's codes in plain words.

import { words } from "./tables.js";

const WORDS = new Map(Object.entries(words));

/** Providers have codes of their own, which are shown nearly as they are. */
export const inWords = (code) => WORDS.get(code) ?? code.replaceAll("_", " ").replace(/^./, (c) => c.toUpperCase());
