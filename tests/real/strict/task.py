"""A task for a coding agent, and the script of the model that guides it."""

import json
import re
import secrets

from tests.real.strict.provider import Call, Turn, require

PROMPT = "Join the words of the three notes, and save them in answer.txt."
# Each client's tool for running a command, and the argument that holds the command.
SHELL_TOOLS = {"Bash": "command", "exec_command": "cmd", "run_shell_command": "command", "bash": "command"}
NOTES = ("first", "second", "third")
STEPS = 4


class Task:
    """Read one note, read two more in parallel, write their words to a file, and say them.

    The script keeps no state and learns the words only from tool results, so any provider can take over at any step,
    and a result that is lost or given to the wrong call fails the task.
    """

    def __init__(self, folder):
        self.folder = folder
        words = [secrets.token_hex(4) for _ in NOTES]
        for note, word in zip(NOTES, words, strict=True):
            (folder / f"{note}.txt").write_text(f"{note}={word}\n")
        self.answer = joined(words)

    @property
    def saved(self):
        return (self.folder / "answer.txt").read_text().strip()


def joined(words):
    return " → ".join(words)


def shell_of(conversation):
    """For a model that it knows, Codex has only `exec`: a custom tool in a namespace, which runs JavaScript."""
    return next((name for name in conversation.tools if name in SHELL_TOOLS or name.endswith("exec")), None)


def step_of(conversation):
    """From 0. None for a request on the side, such as one for a title."""
    if shell_of(conversation) is None:
        return None
    steps_by_results = {0: 0, 1: 1, 3: 2, 4: 3}
    require(len(conversation.results) in steps_by_results, f"The task has {len(conversation.results)} results.")
    return steps_by_results[len(conversation.results)]


def guide(conversation):
    step = step_of(conversation)
    if step is None:
        return Turn("This is no part of the task.", "Notes")
    require(conversation.says(PROMPT), "The task's prompt was lost.")
    tool = shell_of(conversation)

    def run(command):
        if tool not in SHELL_TOOLS:
            (argument,) = conversation.tools[tool]["properties"]
            return Call(tool, {argument: f"text(await tools.exec_command({json.dumps({'cmd': command})}));"})
        require(SHELL_TOOLS[tool] in conversation.tools[tool]["properties"], f"The schema of {tool} was lost.")
        required = dict.fromkeys(conversation.tools[tool].get("required", []), "A step of the task")
        return Call(tool, required | {SHELL_TOOLS[tool]: command})

    def word_of(note):
        outputs = [result.output for result in conversation.results if result.call == run(f"cat {note}.txt")]
        found = re.search(rf"{note}=([0-9a-f]{{8}})", "".join(outputs))
        require(found, f"The task's {note} note is not in its call's result: {conversation.results}")
        return found[1]

    if step == 0:
        return Turn("One note first.\n\nThen the “others”.", calls=[run("cat first.txt")])
    if step == 1:
        return Turn("Both at once.", "Reading the others.", [run("cat second.txt"), run("cat third.txt")])
    answer = joined(word_of(note) for note in NOTES)
    if step == 2:
        return Turn("I have every word.", calls=[run(f'echo "{answer}" > answer.txt')])
    return Turn("It is saved.", f"The answer is {answer}")


def guide_without_tools(conversation):
    """For aider, which calls no functions: it reads the files that a reply names, and saves those that it lists."""
    said = "\n".join(conversation.texts)
    if "commit message" in conversation.texts[0]:
        return Turn("This is no part of the task.", "Save the answer")
    require(PROMPT in said, "The task's prompt was lost.")
    words = dict(re.findall(r"(\w+)=([0-9a-f]{8})", said))
    if not words:
        return Turn("I need the notes.", "Please add " + ", ".join(f"`{note}.txt`" for note in NOTES))
    answer = joined(words[note] for note in NOTES)
    return Turn("I have every word.", f"The answer is {answer}\n\nanswer.txt\n```\n{answer}\n```\n")
