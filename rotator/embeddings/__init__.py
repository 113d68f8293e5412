"""Merges concurrent embedding requests into shared upstream calls, and splits large ones.

A submission is the texts that one request needs from a provider. A lane holds the submissions that may share calls,
and a batch is one such call.

batcher    is the entry point: `inputs` parses a request, `targets` keeps it to one model, and the cache is read
lanes      decides which requests share a lane, and keeps clients from crowding each other out
lane       decides when a batch starts
queue      decides which texts go in a batch
batch      is one call, sized by the limits that `caps` has learned, and written for its provider by `body`
sender     takes a batch through the retry loop, and delivers its vectors
bisector   halves a refused batch until the text at fault is isolated
blame      decides which callers get an error, and what it says
"""
