"""Caches vectors and replies in two tiers: memory, and behind it a file that processes share.

A vector's key is its text's digest. That begins with its "space", a digest of the cache group, the targets and the
parameters. The text itself is never stored.

Both tiers resist scans in the same way. Four fifths of a tier are a protected segment, whose vectors are called
"kept". While that is full, a new vector goes on probation in the last fifth, where the oldest is evicted first. A
vector is kept if it is asked for again, or if it can replace one that has long been idle. So a scan larger than the
cache leaves most of the cache as it was, and gets hits from most of it on the next pass.
"""
