"""The config of an exported model."""

from transformers import PreTrainedConfig


class NanopauseConfig(PreTrainedConfig):
    """`nanopause` holds the keys of model.py's Config. They are nested because vLLM gives `seq_len` its own meaning.

    `stock` is whether the model's source was unedited, and `source_digest` tells one edit from another.
    """

    model_type = "nanopause"
    use_cache: bool = True
