"""Tells people what is in a corpus, and in one step of it."""

import re
from dataclasses import dataclass
from itertools import groupby, pairwise

from stagewatch.config.periods import Period
from stagewatch.config.progress import Counters, totals
from stagewatch.config.spec import TrainerSpec
from stagewatch.errors import StagewatchError

from .corpus import Corpus, Rows, Sample
from .cursors import fingerprint, go_on
from .order import Blend
from .sources import Source
from .tokenizer import Tokenizer

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class ListedSample:
    position: int
    source: str
    epoch: int
    """Counted from 1."""
    start: int
    tokens: list[int]
    text: str | None
    """None when the tokens are not the spec's tokenizer's."""
    trained: list[bool]
    """For each token, whether the loss covers it."""
    documents: list[int]
    """The tokens at which attention and positions start again."""
    parts: list[tuple[str, str]]
    """For conversations: the text in turn, each part `masked`, `trained` or `padding`."""


@dataclass(frozen=True)
class StepListing:
    step: int
    seq_len: int
    skip: tuple[int, int]
    """The entry of `data.skip` that leaves these samples out."""
    samples: list[ListedSample]

    def as_text(self) -> str:
        lines = [
            f"Step {self.step}: {len(self.samples):,} samples at length {self.seq_len}. "
            f"To leave them out, add {list(self.skip)} to data.skip."
        ]
        if any(sample.text is None for sample in self.samples):
            lines.append("Set data.tokenizer to see text in place of token ids.")
        for sample in self.samples:
            place = "packed" if sample.parts else f"from token {sample.start:,}"
            lines.append(
                f"\n--- position {sample.position}: {sample.source}, {place}, epoch {sample.epoch}"
            )
            plain = " ".join(map(str, sample.tokens)) if sample.text is None else sample.text
            # A part's own line ends are spelled out, so that it is plain which side they are on.
            parts = [f"{kind:>7} | " + text.replace("\n", "\\n") for kind, text in sample.parts]
            lines += parts or [plain]
        # Scraped text holds escape codes, which must not reach a terminal as such.
        return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", "\n".join(lines))


def list_step(
    periods: list[Period], corpus: Corpus, done: Counters, tokenizer: Tokenizer
) -> StepListing:
    """The step after `done`, cut to what the curriculum lets it see."""
    *before, period = periods
    trainer, marks = period.trainer, [fingerprint(source) for source in corpus.sources]
    for cursor, mark in zip(period.sources, marks, strict=False):
        if cursor.fingerprint not in (None, mark):
            raise StagewatchError(
                f"{cursor.path} has changed since the run read it; restore it to see that step"
            )
    corpus.follow(go_on(before, trainer, period.start, corpus.sources, marks)[-1])
    step = period.step_after(done)
    located = [corpus.locate(done.samples + index) for index in range(step.batch_size)]
    used = step.folds * step.seq_len + 1
    samples = [_listed(sample, corpus.read([sample]), used, tokenizer) for sample in located]
    skip = located[0].position, located[-1].position + 1
    return StepListing(step.number, step.seq_len, skip, samples)


def _listed(sample: Sample, rows: Rows, used: int, tokenizer: Tokenizer) -> ListedSample:
    tokens, trained, begins = (values[0, :used].tolist() for values in rows)
    parts = []
    if packed := sample.source.packed:
        starts = packed.documents(sample.start, sample.start + used) - sample.start
        for first, end in pairwise([*starts.tolist(), used]):
            if not any(tokens[first:end]):
                parts.append(("padding", f"{end - first:,} of {used:,} tokens"))
                continue
            for is_trained, places in groupby(range(first, end), trained.__getitem__):
                text = tokenizer.decode([tokens[place] for place in places])
                parts.append(("trained" if is_trained else "masked", text or ""))
    return ListedSample(
        sample.position,
        str(sample.source.path),
        sample.epoch + 1,
        sample.start,
        tokens,
        tokenizer.decode(tokens),
        trained,
        [place for place, begun in enumerate(begins) if begun],
        parts,
    )


def _describe_packing(source: Source) -> str:
    if not (packed := source.packed):
        return ""
    trained, padding = (packed.facts[name] / packed.count for name in ("trained", "padding"))
    return (
        f" in {source.tokens.facts['conversations']:,} conversations ({trained:.0%} of the "
        f"samples' tokens are trained on, and {padding:.1%} are padding)"
    )


def describe_sources(trainer: TrainerSpec, corpus: Corpus) -> list[str]:
    """A line for each source, with how often a run from the start goes through it."""
    total = totals(trainer)
    blend = Blend([source.weight for source in corpus.sources])
    lines = []
    for number, source in enumerate(corpus.sources):
        line = (
            f"{source.path}: {source.tokens.count:,} tokens{_describe_packing(source)}; "
            f"{len(source.train):,} training and {len(source.validation):,} validation samples"
        )
        if total:
            epochs = blend.given(number, total.samples) / len(source.train)
            line += f"; the run reads {epochs:,.2f} epochs"
        lines.append(line)
    for source in corpus.held_out:
        lines.append(
            f"{source.path}: {len(source.validation):,} validation samples, the only ones read"
        )
    if not corpus.validation_size:
        lines.append("The validation split is shorter than one sample, so there is no val_loss.")
    return lines
