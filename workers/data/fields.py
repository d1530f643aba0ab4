"""The values of a record's fields, as spreadsheets, pandas and `datasets` write them."""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Mapping

from everstep.workers.data.records import BadRecordError, spellings, why_not_one

_MAX_LITERAL_CHARACTERS = 1 << 20
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_FORMATTED_FLAG = re.compile(r"([01])(\.0*|,00?)?(e[-+]?0+)?")  # as a spreadsheet or numpy.savetxt writes it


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


def shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
