"""Readers that turn input files into records. An unusable record is still yielded, with its `problem` set."""
