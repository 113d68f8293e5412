"""Gathers the Responses readers, writers, fitter and inspector into one `Dialect`."""

from rotator.dialects.base import Dialect
from rotator.dialects.responses.fit import fit, is_plain
from rotator.dialects.responses.inspector import ResponsesInspector
from rotator.dialects.responses.read_reply import ResponsesReader
from rotator.dialects.responses.read_request import read_request
from rotator.dialects.responses.resume_reply import ResumedResponsesWriter
from rotator.dialects.responses.write_reply import ResponsesWriter, error_body, write_reply
from rotator.dialects.responses.write_request import write_request
from rotator.model.request import RESPONSES

DIALECT = Dialect(
    name="responses",
    route=RESPONSES,
    inspector=ResponsesInspector(),
    read_request=read_request,
    write_reply=write_reply,
    stream_writer=ResponsesWriter,
    resumed_writer=ResumedResponsesWriter,
    error_body=error_body,
    write_request=write_request,
    fit=fit,
    reply_reader=ResponsesReader,
    is_plain=is_plain,
)
