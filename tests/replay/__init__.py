"""Replays recorded provider traffic across the dialects: `python -m tests.replay FOLDER`."""
