// Finds the lines of a spec that a refusal is about.

const KEY = /^([\s{-]*)["']?([\w.-]+)["']?\s*:/;
const FIELD = /^\w+(\.[\w-]+)*|\b[a-z_]+(\.[a-z_]+)+\b/g;

/** The first line of each field that begins one, by its dotted path. */
function linesByField(text) {
  const [lines, open] = [new Map(), []];
  text.split("\n").forEach((line, index) => {
    const [, indent, key] = KEY.exec(line) ?? [];
    if (!key) return;
    while (open.at(-1)?.depth >= indent.length) open.pop();
    open.push({ depth: indent.length, key });
    const path = open.map((one) => one.key).join(".");
    if (!lines.has(path)) lines.set(path, index + 1);
  });
  return lines;
}

/** Each line of the message names a line, or a field. A field within braces has the line of its section. */
export function faultyLines(text, message) {
  const lines = message ? linesByField(text) : new Map();
  const nearest = (path) => path && (lines.get(path) ?? nearest(path.split(".").slice(0, -1).join(".")));
  return message.split("\n").map((sentence) => {
    const [, number] = /^(?:Line|the body line) (\d+)/.exec(sentence) ?? [];
    return Number(number) || (sentence.match(FIELD) ?? []).map(nearest).find(Boolean);
  });
}
