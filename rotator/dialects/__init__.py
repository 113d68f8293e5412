"""Reads and writes the requests, replies and streams of four APIs: chat, Responses, Messages and Gemini.

No I/O and no clock. Start at `translation`, which joins the steps of one call:

    client's request  --read_request-->  Prompt  --write_request-->  body  --fit-->  provider
    client's reply    <--write_reply---  Events  <--read_reply-------------------------'

A request in the provider's own dialect takes only the `fit` step, and its reply passes as bytes.

Each dialect is a package with one module for each of those five steps, an `inspector` module that tells how far a reply
has got, and a `dialect` module that gathers them into a `base.Dialect`. `apis` lists the four.

The modules here are what the four share:

    the neutral form      form (a request), events (a reply)
    for reading requests  reading, which raises UnfitError for content that cannot cross
    for writing           writing; tools (custom and namespaced tools as functions), media, schemas, effort
    for fitting           fitting (the target, and what was dropped), edits (drop, rename and set fields),
                          rewrites (the change that an error asks for), tuning (the fields that may be dropped)
    for reading replies   reply_reader, stops (what each stop reason means), usage
    opaque state          opaque (how it travels through a client), state (finding it in relayed bytes)
    following a stream    sse, inspector, progress; deltas (the library's `assemble_stream`)
    finishing an answer   relaying (what a relayed stream holds back), repairs, printed_calls; transcript (what a
                          caller has had), sequel (asking for the rest), seam (proving it); side_effects
    others' JSON          fields, lenient

Beside them, `requests` measures a request for the scheduler, and `vectors`, `native_vectors` and `rerank` serve the
routes that generate no text. `ollama` converts chat for Ollama's own routes.
`rotator.planning.planner` chooses among the dialects for each target.
"""
