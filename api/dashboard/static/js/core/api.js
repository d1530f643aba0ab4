// Requests to the REST API.

const READ_TIMEOUT_MS = 15_000;
const AWAY_STATUSES = [502, 503, 504];

/** Tells of each `answer`, each `silence`, and when the caller has become a `stranger`. */
export const connection = new EventTarget();

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
    this.isOutage = status === 0 || AWAY_STATUSES.includes(status);
  }
}

async function request(url, options) {
  let response, text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    connection.dispatchEvent(new Event("silence"));
    throw new Problem(0, "The service does not answer.");
  }
  connection.dispatchEvent(new Event(AWAY_STATUSES.includes(response.status) ? "silence" : "answer"));
  if (response.status === 401) connection.dispatchEvent(new Event("stranger"));
  const body = text && response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
  if (!response.ok) throw new Problem(response.status, body?.detail ?? `The service answered ${response.status}.`);
  return body;
}

/** Leaves out what is null or empty, and repeats a name for each item of a list. */
export function withQuery(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const search = new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")).toString();
  return search ? `${path}?${search}` : path;
}

export function get(path, query) {
  return request(withQuery(path, query), { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
}

export function post(path, { body, headers } = {}) {
  return request(path, { method: "POST", body, headers: { "X-Everstep-Dashboard": "1", ...headers } });
}

/** For what the service must first measure. */
export const getSlowly = (path, query) => request(withQuery(path, query));

export const remove = (path) => request(path, { method: "DELETE", headers: { "X-Everstep-Dashboard": "1" } });

export async function getAll(path, query) {
  const items = [];
  let cursor = null;
  do {
    const page = await get(path, { ...query, cursor, limit: 1000 });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return items;
}
