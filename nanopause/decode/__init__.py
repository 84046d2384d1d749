"""Sampling from a model, a cached step at a time."""

from nanopause.decode.decoder import Decoder
from nanopause.decode.sampling import Sampling

__all__ = ["Decoder", "Sampling"]
