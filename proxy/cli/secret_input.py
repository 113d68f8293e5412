"""Reads secrets from standard input, with echo off if that is a terminal."""

import getpass
import os
import select
import sys

from rotator import ConfigError

PASTE_PAUSE_SECONDS = 0.2  # a paste has ended once the terminal is silent for so long


def read_secrets(prompt: str, max_bytes: int) -> str:
    """Returns all that is piped in, typed or pasted. Raises ConfigError."""
    if not sys.stdin.isatty():
        content = sys.stdin.buffer.read(max_bytes + 1)
    elif os.name == "posix":
        content = _from_terminal(prompt, max_bytes)
    else:
        content = _from_console(prompt).encode()
    if len(content) > max_bytes:
        raise ConfigError(f"The input is larger than {max_bytes // 2**20} MB. It should hold only keys.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError("The input is not UTF-8 text. Save it again as UTF-8.") from None


def _from_terminal(prompt: str, max_bytes: int) -> bytes:
    """Reads a line, and whatever was pasted with it. `getpass` would discard all but the first line of a paste."""
    import termios
    import tty

    terminal = sys.stdin.fileno()
    usual, silent = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    silent[tty.LFLAG] &= ~termios.ECHO
    try:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, silent)
        print(prompt, end="", file=sys.stderr, flush=True)
        content = piece = os.read(terminal, max_bytes)
        tty.setcbreak(terminal, termios.TCSANOW)  # the last line of a paste may have no newline
        while piece and len(content) <= max_bytes and select.select([terminal], [], [], PASTE_PAUSE_SECONDS)[0]:
            content += (piece := os.read(terminal, max_bytes))
        return content
    finally:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, usual)
        print(file=sys.stderr)


def _from_console(prompt: str) -> str:
    """Reads lines up to an empty one, so that the rest of a paste does not go to Windows's shell."""
    lines = [getpass.getpass(prompt)]
    while lines[-1]:
        lines.append(getpass.getpass("Another key, or Enter to finish: "))
    return "\n".join(lines)
