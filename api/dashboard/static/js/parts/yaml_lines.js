// YAML with its keys, values and comments coloured, a line at a time.

import { h } from "../core/dom.js";

const KEY = /^(\s*(?:- )?)([\w.-]+)(:)(?=\s|$)/;
const TOKEN = /("(?:[^"\\]|\\.)*"|'[^']*'|(?<!\S)#.*|[^\s,[\]{}]+)/;

function coloured(token) {
  if (token.startsWith("#")) return h("span.comment", token);
  if (/^[-+]?\.?\d[\d._]*(e[-+]?\d+)?$/i.test(token)) return h("span.numeral", token);
  return /^(null|true|false|auto)$/.test(token) ? h("span.keyword", token) : token;
}

export function yamlLines(text, faulty = []) {
  return text.split("\n").map((line, index) => {
    const [start = "", indent, key, colon] = KEY.exec(line) ?? [];
    const values = line.slice(start.length).split(TOKEN).map(coloured);
    const content = [indent, key && h("span.key", key), colon, values];
    return h("div.line", { class: faulty.includes(index + 1) && "faulty" }, content);
  });
}
