// A job's spec, with every default filled in.

import { get, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { maySubmit } from "../core/rights.js";
import { toYaml } from "../core/yaml.js";
import { card } from "../parts/panels.js";
import { loading } from "../parts/placeholders.js";
import { yamlLines } from "../parts/yaml_lines.js";

export function specTab({ id }) {
  const element = h("div.slot", loading());

  async function refresh() {
    const spec = await get(`/v1/jobs/${id}/spec`);
    const reuse = maySubmit() && h("a.button", { href: withQuery("#/submit", { like: id }) }, "Edit as a new job");
    patch(element, card("Spec", reuse, h("div.yaml.framed", { tabindex: 0 }, yamlLines(toYaml(spec)))));
  }

  return { element, refresh };
}
