"""Sampling from a model, a cached step at a time."""

from nanopause.decode.decoder import Decoder, Sampling

__all__ = ["Decoder", "Sampling"]
