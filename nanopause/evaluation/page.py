"""The page of `eval.py --against --html`: one file, with no script and nothing to fetch."""

import codecs
import re
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from nanopause.data.tokenizer import Tokenizer
from nanopause.evaluation.gain import SPLITS, Scored, sentences, split_table
from nanopause.evaluation.lens import Layers
from nanopause.evaluation.tables import printable

TOKENS = 20_000  # of text: a browser slows down on many more
BLUE, ORANGE = "33,113,181", "230,97,1"  # a gain and a loss, which most colour-blind readers can tell apart
STROKES = {"state": "#1b9e77", "prediction": "#7b3294", "single stream": "#111", "control": "#999"}
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #111; background: #fff; max-width: 58rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .15rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.split { width: 100%; table-layout: fixed } .split th:nth-child(1), .split th:nth-child(4) { width: 27% }
svg { width: 100%; max-width: 44rem; font-size: 13px }
.document { white-space: pre-wrap; unicode-bidi: plaintext; border-top: 1px solid #bbb; padding: .7rem 0 }
.document span:hover { outline: 1px solid #111 }
.key span { padding: .1rem .5rem; white-space: nowrap }
"""


def table(rows: list[dict[str, str]], kind: str = "") -> str:
    lines = ["".join(f"<th>{escape(title)}</th>" for title in rows[0])]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row.values()) for row in rows]
    return f'<table class="{kind}">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def chart(curves: dict[str, dict[int, float]]) -> str:
    """Loss against block, a line for each stream."""
    left, right, top, bottom = 55, 560, 15, 250
    blocks = max(max(curve) for curve in curves.values())
    losses = [loss for curve in curves.values() for loss in curve.values()]
    low, high = min(losses) - 0.05, max(losses) + 0.05

    def x(block: int) -> float:
        return left + (right - left) * (block - 0.5) / blocks

    def y(loss: float) -> float:
        return bottom - (bottom - top) * (loss - low) / (high - low)

    parts = [f'<text x="{(left + right) / 2}" y="{bottom + 40}" text-anchor="middle">after block</text>']
    parts.append(f'<text transform="translate(12,{bottom / 2}) rotate(-90)" text-anchor="middle">loss, nats</text>')
    for loss in np.linspace(low, high, 5):
        parts.append(f'<path d="M{left},{y(loss):.1f}H{right}" stroke="#ddd"/>')
        parts.append(f'<text x="{left - 6}" y="{y(loss) + 4:.1f}" text-anchor="end">{loss:.2f}</text>')
    for block in range(1, blocks + 1, 1 + blocks // 20):
        parts.append(f'<text x="{x(block):.1f}" y="{bottom + 20}" text-anchor="middle">{block}</text>')
    for place, (name, curve) in enumerate(curves.items()):
        colour = STROKES.get(name, STROKES["control"])
        points = " ".join(f"{x(block):.1f},{y(loss):.1f}" for block, loss in curve.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x(b):.1f}" cy="{y(loss):.1f}" r="3" fill="{colour}"/>' for b, loss in curve.items()]
        parts.append(f'<text x="{right + 12}" y="{top + 20 * (place + 1)}" fill="{colour}">● {name}</text>')
    return f'<svg viewBox="0 0 720 300" role="img" aria-label="Loss after each block">{"".join(parts)}</svg>'


def layers_section(run: Layers, control: Layers) -> str:
    curves: dict[str, dict[int, float]] = {}
    for layers in (run, control):
        for block, streams in enumerate(layers, 1):
            for name, loss in streams.items():
                if layers is control:
                    name = "control" if name == "single stream" else f"control's {name}"
                curves.setdefault(name, {})[block] = loss
    rows = []
    for block in range(1, max(len(run), len(control)) + 1):
        cells = {name.capitalize(): f"{curve[block]:.3f}" if block in curve else "" for name, curve in curves.items()}
        rows.append({"After block": str(block)} | cells)
    return (
        "<h2>Do the streams separate?</h2><p>Each stream's loss on the next token when it goes through the final norm "
        "and the head after each block, on the text's first few thousand tokens. If they separate, the prediction's "
        "loss falls with depth and the state's does not. A block has figures only for the streams it updates.</p>"
        f"{chart(curves)}{table(rows)}"
    )


def stretches(scored: Scored, tokenizer: Tokenizer) -> Iterator[tuple[str, slice]]:
    """The text of each token, or of several where they split a character between them."""
    decoder, start, text = codecs.getincrementaldecoder("utf-8")("replace"), 0, ""
    document = scored.document.tolist()
    for stop, token in enumerate(scored.token.tolist(), 1):
        ends = stop == len(document) or document[stop] != document[start]
        text += decoder.decode(tokenizer.pieces[token] or b"", final=ends)
        if ends or not decoder.getstate()[0]:
            yield text or "∎", slice(start, stop)  # end-of-text and other control tokens have none
            start, text = stop, ""


def visible(text: str) -> str:
    """Control characters as their pictures, since a browser would drop them. A line break keeps a mark to colour."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f]", lambda control: chr(0x2400 + ord(control[0])), text)
    return escape(text).replace("\n", "↵\n")


def shade(gain: float, full: float) -> str:
    return f"background:rgba({BLUE if gain > 0 else ORANGE},{0.6 * min(1, abs(gain) / full):.2f})"


def text_section(scored: Scored, tokenizer: Tokenizer) -> str:
    shown = Scored(*(column[:TOKENS] for column in scored))
    full = max(1e-3, float(np.quantile(np.abs(shown.gain), 0.98)))
    documents: dict[int, list[str]] = {}
    for text, tokens in stretches(shown, tokenizer):
        loss, control_loss = shown.loss[tokens].sum(), shown.control_loss[tokens].sum()
        title = f"gain {control_loss - loss:+.3f}: control {control_loss:.3f}, run {loss:.3f}"
        span = f'<span style="{shade(control_loss - loss, full)}" title="{title}">{visible(text)}</span>'
        documents.setdefault(shown.document[tokens.start], []).append(span)

    key = "".join(f'<span style="{shade(gain, full)}">{gain:+.2f}</span>' for gain in np.linspace(-full, full, 5))
    cut = f" These are the first {TOKENS:,} of {len(scored.token):,} tokens." if len(scored.token) > TOKENS else ""
    blocks = "".join(f'<div class="document">{"".join(spans)}</div>' for spans in documents.values())
    return (
        "<h2>The text</h2><p>Blue is where the run beats the control, and orange where it is worse. Point at a token "
        f"for its losses. ∎ is a token with no text, such as the end of a document.{cut}</p>"
        f'<p class="key">Gain in nats: {key}</p>{blocks}'
    )


def render(
    names: list[str], result: dict[str, Any], scored: Scored, tokenizer: Tokenizer, run: Layers, control: Layers
) -> str:
    """`names` are the run's, the control's and the text's."""
    name, control_name, text_name = (escape(printable(name)) for name in names)
    parts = [
        '<!doctype html><html><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{name} against {control_name}</title><style>{STYLE}</style><body><h1>Where the gain comes from</h1>",
        f"<p>The run <b>{name}</b> against the control <b>{control_name}</b>, on <b>{text_name}</b>.</p>",
        f"<p>{escape(' '.join(sentences(result)))}</p>",
        *(table(split_table(result, split), "split") for split in SPLITS),
        layers_section(run, control),
        text_section(scored, tokenizer),
        "</body></html>\n",
    ]
    return "\n".join(parts)
