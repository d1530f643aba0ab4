"""The values of a record's fields, as spreadsheets, pandas and `datasets` write them."""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Mapping

from everstep.workers.data.records import BadRecordError, key_of, spellings, why_not_one

_MAX_LITERAL_CHARACTERS = 1 << 20
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_FORMATTED_FLAG = re.compile(r"([01])(\.0*|,00?)?(e[-+]?0+)?")  # as a spreadsheet or numpy.savetxt writes it
_VERDICTS = {
    **dict.fromkeys(["chosen", "accepted", "preferred", "desirable", "good", "correct", "thumbs_up"], True),
    **dict.fromkeys(["rejected", "dispreferred", "undesirable", "bad", "incorrect", "wrong", "thumbs_down"], False),
}


def value_of(fields: Mapping[str, object], *keys: str) -> object:
    """Of the first of `keys` that is there, in any letter case, and not null. pandas writes a missing value as NaN."""
    for key in keys:
        names = [key] if key in fields else spellings(key, map(str, fields))
        if len(names) > 1:
            raise BadRecordError(why_not_one(key, names, "field"))
        value = fields[names[0]] if names else None
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            return value
    return None


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def filled(fields: Mapping[str, object], *keys: str) -> list[str]:
    """Those of `keys` whose values are not empty, as the list `[]` in a table's cell is."""
    return [key for key in keys if not is_empty(value := value_of(fields, key)) and value != "[]"]


def first_with_text(fields: Mapping[str, object], *keys: str) -> str | None:
    """The first of `keys` whose value is not empty. As an answer, `[]` is text."""
    return next((key for key in keys if not is_empty(value_of(fields, key))), None)


def parsed(value: object) -> object:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python. Anything else stays as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value, strict=False)
        if len(value) <= _MAX_LITERAL_CHARACTERS:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # NumPy puts a line break and no comma between the objects of an array.
                return json.loads(json.dumps(ast.literal_eval(value.replace("}\n {", "}, {"))))
    return value


def as_flag(value: object) -> bool | None:
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return _FLAGS.get(number[1] if (number := _FORMATTED_FLAG.fullmatch(text)) else text)


def as_verdict(value: object) -> bool | None:
    """Whether a label calls an answer good. None if it says something else, such as a topic."""
    if not isinstance(value, str | int | float):
        return None
    if (flag := as_flag(value)) is not None:
        return flag
    return False if re.fullmatch(r"-\d+(\.\d*)?", str(value).strip()) else _VERDICTS.get(key_of(str(value)))


def shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
