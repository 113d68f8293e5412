"""Vectors and replies already paid for: in memory and, behind that, in a file that processes share.

A vector goes by its text's digest, which begins with its space: a digest of the cache group, the model and
the parameters. No text is held.

Both tiers resist scans in the same way. Four fifths of a tier are for kept vectors. While those are full, a
new vector is on probation in the last fifth, where the oldest goes first. It is kept if it is asked for
again, or if it can take the place of one that has long been idle. So a scan larger than the cache leaves
most of it as it was, and finds most of it useful on its next pass.
"""
