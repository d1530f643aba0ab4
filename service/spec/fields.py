"""The kinds of value that a spec's fields take, and how a message shows one."""

import json
import math
import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def _spelt_out(value: object) -> object:
    """Reads a count as people write it, such as 15T, 3e11 or 1,000,000."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(value).strip().lower())
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?(?:e\+?\d{1,2})?) ?([kmbt]?)", text)
    return round(Decimal(found[1]) * _MULTIPLES.get(found[2], 1)) if found else value


Number = BeforeValidator(_not_a_truth_value)
Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, lt=2**53), Number]
TokenCount = Annotated[int, Field(ge=1, le=10**18), Number, BeforeValidator(_spelt_out)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63), Number]
Positive = Annotated[float, Field(gt=0), Number]
PositiveOrZero = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, lt=1), Number]
# Of the run's steps, above 0 and up to 100.
_PERCENTAGE = r"^(100(\.0{1,12})?|[1-9][0-9]?(\.[0-9]{1,12})?|0\.0{0,11}[1-9][0-9]{0,11})%$"
Percentage = Annotated[str, Field(pattern=_PERCENTAGE, json_schema_extra={"format": "percentage"})]
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


def in_steps(given: int | str, steps: int) -> int:
    """A number of steps as it is, or a percentage of `steps`, rounded up."""
    return given if isinstance(given, int) else math.ceil(Decimal(given.removesuffix("%")) * steps / 100)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        ser_json_inf_nan="constants",  # as null, an override of NaN would quietly become the default
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


_MISLEADING = re.compile(r"|\s.*|.*[\s.]|[-+.\d][-+.\deE]*|true|false|null")


def shown(value: object) -> str:
    """As it would be written in a spec. Quotes show text that could be taken for something else."""
    is_plain = isinstance(value, str) and value.isprintable() and not _MISLEADING.fullmatch(value)
    text = str(value) if is_plain else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:197]}..."
