"""Gathers the Gemini readers, writers, fitter and inspector into one `Dialect`."""

from rotator.dialects.base import Dialect
from rotator.dialects.gemini.fit import fit
from rotator.dialects.gemini.inspector import GeminiInspector
from rotator.dialects.gemini.read_reply import GeminiReader
from rotator.dialects.gemini.read_request import read_request
from rotator.dialects.gemini.write_reply import GeminiWriter, error_body, write_reply
from rotator.dialects.gemini.write_request import write_request
from rotator.model.request import GENERATE_CONTENT

DIALECT = Dialect(
    name="gemini",
    route=GENERATE_CONTENT,
    inspector=GeminiInspector(),
    read_request=read_request,
    write_reply=write_reply,
    stream_writer=GeminiWriter,
    resumed_writer=GeminiWriter.after,
    error_body=error_body,
    write_request=write_request,
    fit=fit,
    reply_reader=GeminiReader,
)
