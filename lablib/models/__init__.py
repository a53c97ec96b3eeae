"""A file for each family of models. Each registers its policy with `policies`, and its stages if it has any."""

from . import gpt2, gpt_neox, llama, lora, pp_plan, t5, tp_plan  # noqa: F401
