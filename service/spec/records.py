"""Writes down what a run is."""

from everstep.service.spec.documents import dump_document
from everstep.workers.storage.output import CodeRecord, Output, RunRecord

_HEADING = "# The whole spec of this run, as it now stands. Everstep rewrites this file.\n"


def write_run(output: Output, record: RunRecord | CodeRecord) -> None:
    output.write_record(record)
    output.spec.overwrite((_HEADING + dump_document(record.spec, allow_unicode=True)).encode())
