"""The config of an exported model."""

from transformers import PreTrainedConfig


class NanopauseConfig(PreTrainedConfig):
    """`nanopause` holds the keys of model.py's Config. They are nested because vLLM gives `seq_len` its own meaning."""

    model_type = "nanopause"
