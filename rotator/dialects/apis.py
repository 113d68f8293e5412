"""The four dialects, by name and by route."""

from rotator.dialects.chat import dialect as chat
from rotator.dialects.chat.inspector import CompletionInspector
from rotator.dialects.gemini import dialect as gemini
from rotator.dialects.messages import dialect as messages
from rotator.dialects.responses import dialect as responses
from rotator.model.request import COMPLETIONS, COUNT_CONTENT, COUNT_TOKENS, INPUT_TOKENS

BY_NAME = {module.DIALECT.name: module.DIALECT for module in (chat, responses, messages, gemini)}
BY_ROUTE = {dialect.route: dialect for dialect in BY_NAME.values()}
# The inspector of each route that generates text, and so can stream.
INSPECTORS = {route: dialect.inspector for route, dialect in BY_ROUTE.items()} | {COMPLETIONS: CompletionInspector()}
# The routes that count a request's tokens, and the dialect of that request.
COUNTING = {COUNT_TOKENS: messages.DIALECT, COUNT_CONTENT: gemini.DIALECT, INPUT_TOKENS: responses.DIALECT}
