"""Decides what a failed call means, what to do next, and who was at fault. No I/O and no clock.

classify     gives a reply its kind, from the tables in `rules`
attempt_log  records what has happened to one request
policy       reads that log, and returns the request's next step
attribution  reads it once more at the end, and returns what each key and target is charged with
"""
