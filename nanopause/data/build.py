"""One pass over the sources: read them in chunks, tokenize those on every core, and split the tokens."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

from tqdm import tqdm

from nanopause.data.chunks import CHUNK, Chunk, Passage, Skipped, read_chunks
from nanopause.data.encode import Encoder, Work, saved_encoder
from nanopause.data.progress import Journal, Progress, digest
from nanopause.data.read_ahead import HeadStart
from nanopause.data.readers import CODECS, NotText, Reading, kind_of
from nanopause.data.records import content_of
from nanopause.data.sources import Source, find_sources
from nanopause.data.split import Split
from nanopause.data.tokenizer import Tokenizer
from nanopause.data.workers import cores, in_parallel
from nanopause.errors import UserError, say

SAVE_EVERY = 2.0  # seconds
MAX_AHEAD = 8  # files


@dataclass(frozen=True)
class Job:
    sources: list[Source]
    how: Reading
    val_fraction: float
    max_tokens: int | None
    sample_only: bool = False  # keep only the pool, to train a tokenizer on


def chunks_of(source: Source, how: Reading) -> Iterator[Chunk | UserError]:
    try:
        yield from read_chunks(source.file.fetch(), source.file.name, how)
    except NotText as error:
        yield error if source.named else Skipped(0, str(error))
    except UserError as error:
        yield error


def is_slow(source: Source) -> bool:
    """To download or to unpack."""
    file = source.file
    packed = file.inside.suffix.lower() in CODECS or kind_of(file.name) == "parquet"
    return file.revision is not None or (packed and file.size > CHUNK)


def files_in_turn(job: Job, first: int, work: Path) -> Iterator[tuple[int, Iterator[Chunk | UserError]]]:
    """Each file's number and chunks. On a machine with cores to spare, the next few large files get a head start."""
    started: dict[int, HeadStart[Chunk | UserError]] = {}
    try:
        for file in range(first, len(job.sources)):
            ahead = min(cores() // 4, MAX_AHEAD)
            if job.max_tokens:  # which may be reached in any file, so that the next would be downloaded in vain
                ahead = min(ahead, file // 4)
            for later, source in enumerate(job.sources[file + 1 : file + 1 + ahead], file + 1):
                if later not in started and is_slow(source):
                    started[later] = HeadStart(chunks_of(source, job.how), work)
            yield file, started.pop(file).all_items() if file in started else chunks_of(job.sources[file], job.how)
    finally:
        for reader in started.values():
            reader.stop.set()


def batches(job: Job, first_file: int, first_chunk: int, work: Path) -> Iterator[tuple[int, list[Work]]]:
    """Each with its size. Where they end depends on the sources alone, so the result is the same on any machine."""
    batch: list[Work] = []
    size = 0
    for file, chunks in files_in_turn(job, first_file, work):
        source = job.sources[file]
        if batch and job.sources[file - 1].side != source.side:
            yield size, batch
            batch, size = [], 0
        for number, chunk in enumerate(chunks):
            item = Work(file, source.file.name, number, chunk)
            if isinstance(chunk, UserError):
                yield size, [*batch, item]
                return
            if (file, number) < (first_file, first_chunk):  # done before an interruption
                continue
            batch.append(item)
            size += chunk.size + 64  # so that empty chunks make no huge batch
            if size >= CHUNK:
                yield size, batch
                batch, size = [], 0
    if batch:
        yield size, batch


def start(job: Job, tokenizer: Tokenizer, work: Path) -> tuple[Split, Journal, Progress]:
    """From where the same job stopped, or else from nothing."""
    options = vars(job) | dict(sources=None, how=asdict(replace(job.how, skip_broken=False)), chunk=CHUNK)
    journal = Journal(work / "progress.json", job.sources, digest([options, tokenizer.files_digest]))
    staged = work / "staged"
    progress = journal.load(job.how.skip_broken) if staged.exists() else None
    if progress:
        say(f"resuming after {progress.tally.train + progress.tally.pool:,} tokens")
        journal.save()  # any later state is about to be cut from the files
    else:
        progress = Progress()
        shutil.rmtree(work, ignore_errors=True)
        staged.mkdir(parents=True)
    tokenizer.save(staged)
    split = Split(
        work, staged, tokenizer, job.sources, job.val_fraction, job.max_tokens, progress.tally, job.sample_only
    )
    return split, journal, progress


def tokenize(job: Job, tokenizer: Tokenizer, work: Path) -> tuple[Split, Counter[str]]:
    """The Split, ready to finish, and counts of what was skipped. All files go under `work`."""
    split, journal, progress = start(job, tokenizer, work)
    if progress.full:
        return split, progress.skipped
    today = datetime.fromisoformat(progress.started)
    encoder, make = Encoder(tokenizer, job.how, today), partial(saved_encoder, split.staged, job.how, today)
    results = in_parallel(encoder, make, batches(job, progress.file, progress.chunk, work))
    count, saved_at = split.train.length + split.pool.length, time.monotonic()
    bar = tqdm(total=job.max_tokens, initial=count, unit=" tokens", unit_scale=True, disable=None)
    try:
        with closing(results), bar:
            for encoded in results:
                for note in encoded.notes[: max(0, 5 - progress.skipped["files that are not text"])]:
                    say(note)
                split.add(encoded)
                progress.skipped += encoded.skipped
                progress.file, progress.chunk = encoded.position
                progress.full = split.is_full()
                journal.note(progress)
                if time.monotonic() - saved_at > SAVE_EVERY:
                    split.sync()
                    journal.save()
                    saved_at = time.monotonic()
                count += len(encoded.tokens)
                bar.update(len(encoded.tokens))
                if bar.disable and count % 10**8 < len(encoded.tokens):
                    say(f"{count:,} tokens")
                if progress.full:
                    break
    finally:
        split.sync()
        journal.save()
    return split, progress.skipped


def read_texts(names: list[str]) -> list[str]:
    """The sources' texts, in memory, for measuring a tokenizer alone."""
    texts: list[object] = []
    how = Reading()
    for source in find_sources(names, [], Counter()):
        for chunk in chunks_of(source, how):
            if isinstance(chunk, UserError):
                raise chunk
            if isinstance(chunk, Passage):
                texts.append(chunk.text)
            elif not isinstance(chunk, Skipped):
                texts += [content_of(record, how.field) for _, record in chunk.records]
    return [text for text in texts if isinstance(text, str)]
