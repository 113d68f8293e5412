// The API's codes in plain words.

import { words } from "./tables.js";

const WORDS = new Map(Object.entries(words));

/** Returns a code's wording. An unknown code, such as a provider's own, only gets spaces and a capital letter. */
export const inWords = (code) => WORDS.get(code) ?? code.replaceAll("_", " ").replace(/^./, (c) => c.toUpperCase());
