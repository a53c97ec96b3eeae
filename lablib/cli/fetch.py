"""Download every model that the course uses, so that it runs without a network.

They go to Hugging Face's cache, which HF_HOME moves. Afterwards, set HF_HUB_OFFLINE=1 where there is no network.
"""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..checkpoints.hub import download
from ..decoder.machinery.text import TOKENIZER_FILES

_WHOLE = ["config.json", "generation_config.json", "model.safetensors"]
_WHOLE += [*TOKENIZER_FILES, "special_tokens_map.json", "spiece.model"]
MODELS = {
    "EleutherAI/pythia-14m": _WHOLE,
    "EleutherAI/pythia-70m": _WHOLE,
    "EleutherAI/pythia-160m": _WHOLE,
    "EleutherAI/pythia-1.4b": ["config.json"],  # the course needs only its sizes
    "google-t5/t5-small": _WHOLE,
    "google/flan-t5-small": _WHOLE,
    "google-bert/bert-base-uncased": _WHOLE,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _WHOLE,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="download nothing, and fail if a model is missing"
    )


def cached(name: str) -> list[Path]:
    """The files of a model that is ready for use; of any other, none."""
    from huggingface_hub import try_to_load_from_cache

    paths = {file: try_to_load_from_cache(name, file) for file in MODELS[name]}
    found = {file: Path(path) for file, path in paths.items() if isinstance(path, str)}
    needed = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"} & set(paths)
    return list(found.values()) if needed <= set(found) else []


def run(args: Namespace) -> None:
    from huggingface_hub import constants

    for name, patterns in MODELS.items():
        if not args.check and not cached(name):
            download(name, patterns)
        size = sum(path.stat().st_size for path in cached(name))
        print(f"{name:<38}{f'{math.ceil(size / 1e6):6} MB' if size else '  missing'}", flush=True)
    missing = [name for name in MODELS if not cached(name)]
    if missing:
        raise OSError(
            f"{constants.HF_HUB_CACHE} lacks {len(missing)} of the {len(MODELS)} models. "
            "Run `lablib fetch` with a network, and with HF_HUB_OFFLINE unset."
        )
    print(f"All are in {constants.HF_HUB_CACHE}. Without a network, set HF_HUB_OFFLINE=1.")
