"""`rotator embed`: a file of texts in, a .npy array out."""

import argparse
import asyncio
import base64
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from proxy.cli.embed_files import Output, read_texts
from rotator import BadRequestError, ConfigError, RateLimitError, RotatingClient, RotatorError

FIRST_CHUNK, MAX_CHUNK, MAX_CHUNK_CHARS = 32, 4096, 4_000_000
CHUNK_SECONDS = 5  # Chunks are sized to take about this long, which is all that an interruption loses.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="UTF-8, one text a line; JSON Lines if .jsonl or .ndjson")
    add("--model", required=True, help="for example local/Xenova/all-MiniLM-L6-v2")
    add("--out", required=True, type=Path, help="the .npy file to write, one row a line")
    add("--field", help="read FILE as JSON Lines and embed this field (default: text)")
    add("--dimensions", type=int, help="the width of the vectors, if the model can shorten them")
    add("--input-type", help="for example query or document, if the provider tells them apart")
    add("--prompt-name", help="one of the model's named prompts")
    add("--max-wait", type=float, default=300, metavar="SECONDS", help="longest wait for a key (default: 300)")


async def run(args: argparse.Namespace) -> int:
    field = args.field or ("text" if args.file.suffix.lower() in (".jsonl", ".ndjson", ".json") else None)
    if not await asyncio.to_thread(args.file.is_file):
        raise ConfigError(f"{args.file} is not a file. It is read twice, so it cannot be a pipe.")
    lock = Path(f"{args.out}.lock")
    try:
        # Read it all first, so that a bad line is found before anything is paid for.
        total, texts = 0, read_texts(args.file, field)
        while chunk := await asyncio.to_thread(_take, texts, MAX_CHUNK):
            total += len(chunk)
        if not total:
            raise ConfigError(f"{args.file} has no texts.")
        with FileLock(lock, timeout=0):
            output = await _embed_file(args, field, total)
            await asyncio.to_thread(output.finish)
        await asyncio.to_thread(lock.unlink, missing_ok=True)
    except Timeout:
        raise ConfigError(f"Another run is writing {args.out}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename or args.out}: {error.strerror}.") from error
    done = output.progress
    print(f"Wrote {args.out}: {done.rows} rows of {done.width} float32, {done.tokens} tokens.")
    return 0


async def _embed_file(args: argparse.Namespace, field: str | None, total: int) -> Output:
    names = ("model", "dimensions", "input_type", "prompt_name")
    params = {name: value for name in names if (value := getattr(args, name)) is not None}
    texts = read_texts(args.file, field)
    output = await asyncio.to_thread(Output, args.out, params, texts)
    done = output.progress

    async def embed(chunk: list[str]) -> None:
        try:
            reply = await client.aembedding(input=chunk, encoding_format="base64", **params)
        except RateLimitError as error:
            if len(chunk) == 1 or (error.retry_after or 0) <= args.max_wait:
                raise
            # The day's quota is spent. The cache holds what it bought: find those rows and save them.
            await embed(chunk[: len(chunk) // 2])
            await embed(chunk[len(chunk) // 2 :])
        else:
            vectors = [base64.b64decode(item.embedding) for item in reply.data]
            await asyncio.to_thread(output.append, chunk, vectors, reply.usage.total_tokens)
            bar.update(len(chunk))

    # The client spreads each chunk over the keys. Chunks go singly: side by side, they could share
    # out a small quota so that none of them finished.
    settings = args.settings.model_copy(update={"cache_mb": 64, "max_wait": args.max_wait})
    async with RotatingClient(settings=settings) as client:
        with tqdm(total=total, initial=done.rows, unit=" texts", disable=None) as bar:
            size = FIRST_CHUNK
            while chunk := await asyncio.to_thread(_take, texts, size):
                started = time.monotonic()
                try:
                    await embed(chunk)
                except RotatorError as error:
                    raise _explain(error, args.file, done.rows, total) from error
                growth = CHUNK_SECONDS / max(time.monotonic() - started, CHUNK_SECONDS / 4)
                size = min(max(int(size * growth), FIRST_CHUNK), MAX_CHUNK)
    return output


def _take(texts: Iterator[str], count: int) -> list[str]:
    chunk, chars = [], 0
    for text in texts:
        chunk.append(text)
        chars += len(text)
        if len(chunk) == count or chars > MAX_CHUNK_CHARS:
            break
    return chunk


def _explain(error: RotatorError, file: Path, saved: int, total: int) -> RotatorError:
    message, advice = str(error), "Run the same command to resume."
    if isinstance(error, BadRequestError) and (match := re.fullmatch(r"input\[(\d+)\]", error.param or "")):
        message = f"{file}, line {saved + int(match[1]) + 1}: {message.replace(match[0], 'the text')}"
        advice = "Mend that line, then run the same command to resume."
    elif isinstance(error, RateLimitError) and error.retry_after:
        advice = f"Run the same command in {timedelta(seconds=int(error.retry_after) + 1)} to resume."
    elif not saved:
        return error
    return type(error)(f"{message.rstrip('.')}. Saved {saved} of {total} rows. {advice}")
