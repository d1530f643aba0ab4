"""The manual's page of the spec, against the schema."""

import re
from pathlib import Path

import yaml

from docs.spec_tables import TERMS_PAGE, current_page, current_terms_page
from everstep.service.spec.schema import JobSpec

PAGE = Path(__file__).parent.parent / "docs/spec.md"
SECTIONS = ("model", "data", "train", "parallel", "resources", "checkpoint", "health", "tracking")


def fields_of_the_schema():
    schema = JobSpec.model_json_schema()
    fields = {name: field for name, field in schema["properties"].items() if name not in SECTIONS}
    for section in SECTIONS:
        inner = schema["$defs"][f"{section.capitalize()}Spec"]["properties"]
        fields |= {f"{section}.{name}": field for name, field in inner.items()}
    return fields


def test_page_is_as_make_docs_writes_it():
    assert PAGE.read_text() == current_page()


def test_page_of_terms_is_as_make_docs_writes_it():
    assert TERMS_PAGE.read_text() == current_terms_page()


def test_page_has_each_field_with_its_default():
    shown = dict(re.findall(r"^\| \[?`(.*?)`.*? \| .*? \| `?(.*?)`? \|", PAGE.read_text(), re.MULTILINE))
    for path, field in fields_of_the_schema().items():
        assert path in shown
        if field.get("default") is not None:
            assert yaml.safe_load(shown[path].replace("1e-", "1.0e-")) == field["default"], path
