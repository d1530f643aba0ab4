// What the user is writing. It is kept for this tab alone and dropped at a logout, as `env` may hold a secret.

import { me } from "./rights.js";

const keyOf = (page) => `draft ${page} ${me.name}`;

export const read = (page) => JSON.parse(sessionStorage.getItem(keyOf(page)));
export const dropAll = () => sessionStorage.clear();

export function keep(page, draft) {
  try {
    sessionStorage.setItem(keyOf(page), JSON.stringify(draft));
  } catch {
    sessionStorage.removeItem(keyOf(page)); // it is too long, and an older one would mislead
  }
}
