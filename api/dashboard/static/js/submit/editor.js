// A plain text area, over a coloured copy of its text.

import { h, patch } from "../core/dom.js";
import { yamlLines } from "../parts/yaml_lines.js";
import { faultyLines } from "./faulty_lines.js";

const MOST_CHARACTERS_COLOURED = 50_000;
const PLACEHOLDER = "name: tutor\nmodel: HuggingFaceTB/SmolLM2-135M\ndata: corpus.jsonl";

export function editor({ changed, submitted }) {
  const copy = h("div.yaml", { "aria-hidden": "true" });
  const area = h("textarea", {
    "aria-label": "Job spec",
    "aria-describedby": "verdict",
    placeholder: PLACEHOLDER,
    wrap: "off",
    spellcheck: "false",
    autocapitalize: "off",
    oninput: edited,
    onscroll: align,
    onkeydown,
  });
  const element = h("div.editor", copy, area);

  function align() {
    copy.style.translate = `${-area.scrollLeft}px ${-area.scrollTop}px`;
  }

  function paint(message = "") {
    const isLong = area.value.length > MOST_CHARACTERS_COLOURED;
    element.classList.toggle("uncoloured", isLong);
    patch(copy, !isLong && yamlLines(area.value, faultyLines(area.value, message)));
    align();
  }

  function edited() {
    paint();
    changed(area.value);
  }

  // Tab is left to the browser, so that the keyboard is never trapped here.
  function onkeydown(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    const before = area.value.slice(0, area.selectionStart);
    const [indent] = /^ */.exec(before.slice(before.lastIndexOf("\n") + 1));
    if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      submitted();
    } else if (indent && document.execCommand("insertText", false, `\n${indent}`)) {
      event.preventDefault(); // no other way of inserting can be undone
    }
  }

  function replace(text) {
    area.value = text;
    edited();
  }

  paint();
  return { element, replace, pointAt: paint };
}
