"""Decides what a failed call means, what to do next, and who was at fault. No I/O and no clock.

classify     assigns a kind to an error reply, using the tables in `rules`
attempt_log  records what has happened to one request
policy       reads that log, and returns the request's next step
attribution  reads the log when the request ends, and attributes each failure to a key, a target or the request
"""
