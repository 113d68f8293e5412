"""Embedding requests, which share their upstream calls.

batcher    takes a request in: `inputs` reads it, `targets` holds it to one model, and `cache` answers what it can
lanes      decides which requests share a lane, and keeps clients from crowding each other out
lane       decides when a batch leaves
queue      decides which texts are in it
batch      is one call, within the `caps` that the lane has learned, and in the words of `body`
sender     takes a batch through the retry loop, and shares out its vectors and its bill
bisector   halves a refused batch until the text at fault stands alone
blame      decides which callers an error reaches, and in what words
"""
