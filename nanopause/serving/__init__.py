"""Hugging Face models in and out, and the vLLM plugin. The core does not depend on any of this."""


def register_with_vllm() -> None:
    """vLLM calls this through an entry point, in each of its processes. The model itself is imported only if used."""
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from nanopause.serving.configuration_nanopause import NanopauseConfig

    AutoConfig.register("nanopause", NanopauseConfig, exist_ok=True)  # so that serving needs no --trust-remote-code
    ModelRegistry.register_model("NanopauseForCausalLM", f"{__name__}.vllm_model:NanopauseForCausalLM")
