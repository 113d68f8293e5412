"""Gathers the Messages readers, writers, fitter and inspector into one `Dialect`."""

from rotator.dialects.base import Dialect
from rotator.dialects.messages.fit import fit, is_plain
from rotator.dialects.messages.inspector import MessagesInspector
from rotator.dialects.messages.read_reply import MessagesReader
from rotator.dialects.messages.read_request import read_request
from rotator.dialects.messages.write_reply import MessagesWriter, error_body, write_reply
from rotator.dialects.messages.write_request import write_request
from rotator.model.request import MESSAGES

DIALECT = Dialect(
    name="messages",
    route=MESSAGES,
    inspector=MessagesInspector(),
    read_request=read_request,
    write_reply=write_reply,
    stream_writer=MessagesWriter,
    resumed_writer=MessagesWriter.after,
    error_body=error_body,
    write_request=write_request,
    fit=fit,
    reply_reader=MessagesReader,
    is_plain=is_plain,
)
