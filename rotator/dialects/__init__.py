"""Reads and writes the requests, replies and streams of four APIs: chat, Responses, Messages and Gemini.

The package does no I/O and reads no clock. Start at `translation`, which joins the steps of one call:

    client's request  --read_request-->  Prompt  --write_request-->  body  --fit-->  provider
    client's reply    <--write_reply---  Events  <--read_reply-------------------------'

A request in the provider's own dialect takes only the `fit` step, which adjusts it to what the target accepts, and its
reply is relayed as bytes. The dialect in which the provider is called is the "wire".

Each dialect is a package with one module for each of those five steps, an `inspector` module that tells how far a reply
has got, and a `dialect` module that gathers them into a `base.Dialect`. `apis` lists the four.

The modules here are what the four share:

    the neutral form      form (a request), events (a reply)
    for reading requests  reading, which raises UnfitError for content that cannot be translated
    for writing           writing; tools (custom and namespaced tools as functions), media, schemas, effort
    for fitting           fitting (the target, and what was dropped), edits (drop, rename and set fields),
                          rewrites (the change that an error asks for), tuning (the fields that may be dropped),
                          overflow (errors about a prompt's length), pairs (tool calls that lack a result)
    for reading replies   reply_reader, stops (what each stop reason means), usage and bills (what a reply used)
    opaque state          opaque (how it travels through a client), state (finding it in relayed bytes)
    following a stream    sse, inspector, progress; deltas (the library's `assemble_stream`),
                          reshaping (a whole reply as a stream, and the reverse)
    finishing an answer   relaying (what a relayed stream holds back), repairs, printed_calls; transcript (what
                          the caller has received), sequel (the request for the rest of a cut answer), seam (checking
                          that the two join); side_effects (which requests are safe to send twice)
    untrusted JSON        fields, lenient

Beside them, `requests` measures a request for the scheduler, and `vectors`, `native_vectors` and `rerank` serve the
routes that generate no text. `ollama` converts chat for Ollama's own routes.
`rotator.planning.planner` chooses among the dialects for each target.
"""
