"""Gathers the Chat Completions readers, writers, fitter and inspector into one `Dialect`."""

from rotator.dialects.base import Dialect
from rotator.dialects.chat.fit import fit
from rotator.dialects.chat.inspector import ChatInspector
from rotator.dialects.chat.read_reply import ChatReader
from rotator.dialects.chat.read_request import read_request
from rotator.dialects.chat.write_reply import ChatWriter, error_body, write_reply
from rotator.dialects.chat.write_request import write_request
from rotator.model.request import CHAT

DIALECT = Dialect(
    name="chat",
    route=CHAT,
    inspector=ChatInspector(),
    read_request=read_request,
    write_reply=write_reply,
    stream_writer=ChatWriter,
    resumed_writer=ChatWriter.after,
    error_body=error_body,
    write_request=write_request,
    fit=fit,
    reply_reader=ChatReader,
)
