"""Describes the tools that Anthropic defines and the client runs, such as bash and the text editor.

Claude is trained on them, so a request gives only their type and name. Any other model needs a description and a
schema.
"""

from rotator.dialects.form import Json, Tool

_TEXT = {"type": "string"}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_USAGE = (
    "view shows the file or folder at path, or only the lines in view_range. create writes file_text to path. "
    "str_replace changes old_str, which must occur once, to new_str. insert puts insert_text after line insert_line."
)
_FILE_ARGUMENTS: Json = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": {"type": "integer"},
    "view_range": {"type": "array", "items": {"type": "integer"}},
}


def _commands(names: list[str], arguments: Json) -> Json:
    properties = {"command": {"type": "string", "enum": names}, **arguments}
    return {"type": "object", "properties": properties, "required": ["command"]}


_BASH = (
    "Runs a command in a bash shell that lasts from call to call, or restarts that shell.",
    {"type": "object", "properties": {"command": _TEXT, "restart": {"type": "boolean"}}},
)
_DEFINITIONS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20250728": (f"Reads and edits files. {_FILE_USAGE}", _commands(_FILE_COMMANDS, _FILE_ARGUMENTS)),
    "memory_20250818": (
        "Keeps notes in files under /memories, which outlast this conversation. View that folder before a task. "
        f"{_FILE_USAGE} delete removes path. rename moves old_path to new_path.",
        _commands([*_FILE_COMMANDS, "delete", "rename"], _FILE_ARGUMENTS | {"old_path": _TEXT, "new_path": _TEXT}),
    ),
}


def defined_tool(kind: str, name: str) -> Tool | None:
    """Returns the full definition of the tool whose `type` is `kind`, or None if that type is unknown."""
    return Tool(name, *_DEFINITIONS[kind]) if kind in _DEFINITIONS else None
