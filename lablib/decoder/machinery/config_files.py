"""config.json and config.ini, read into a `Config`. Every refusal names the file and the key."""

import configparser
import json
import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from ...checkpoints.hub import AGAIN
from ..config import ACTIVATIONS, Config

_REQUIRED = object()
_SYNONYMS = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh") | {"swish": "silu"}
_INI_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_ROPE_KEYS = "rope_type", "type", "rope_theta", "partial_rotary_factor"


class Settings:
    """A file's keys and values, each checked as it is asked for."""

    def __init__(self, path: Path, values: Mapping[str, object], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self._prefix = prefix  # for keys inside another key

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise ValueError(f"in {self.path}, {self._prefix}{key} {problem}")

    def expected(self, key: str, words: str) -> NoReturn:
        self.refuse(key, f"must be {words}, not {reprlib.repr(self.values[key])}")

    def get(self, key: str, default: object = _REQUIRED) -> object:
        value = self.values.get(key, default)
        if value is _REQUIRED:
            self.refuse(key, "is missing: add it")
        return value

    def whole(self, key: str, default: object = _REQUIRED, least: int = 1, most: float = math.inf) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.expected(key, f"a whole number from {least} {'up' if most == math.inf else f'to {most}'}")
        return value

    def number(self, key: str, default: float, least: float, most: float) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
            self.expected(key, f"a number from {least:g} to {most:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.expected(key, "true or false")
        return bool(value)

    def only(self, key: str, supported: object, why: str) -> None:
        """For a key that may be left out, and can have just one value."""
        if self.values.get(key) not in (None, supported):
            self.refuse(key, f"is {reprlib.repr(self.values[key])}, but {why}")


class JsonConfig(NamedTuple):
    config: Config
    tied: bool  # the head may be left out of the files, and is then the embedding
    attention_bias: bool


def read_config_json(path: Path) -> JsonConfig:
    """transformers' GPTNeoXConfig, with its defaults for all but the sizes."""
    file = Settings(path, _parse_json(path))
    family = file.get("model_type")
    if family != "gpt_neox":
        file.refuse(
            "model_type",
            f"makes it a {reprlib.repr(family)} model, and the decoder runs only GPT-NeoX, such as "
            "EleutherAI/pythia-160m. For other families see lablib.parallelize.",
        )
    width = file.whole("hidden_size", most=2**31)
    heads = file.whole("num_attention_heads")
    if width % heads:
        file.expected("num_attention_heads", f"a divisor of hidden_size ({width})")
    head_size = width // heads
    file.only("head_dim", head_size, f"hidden_size and num_attention_heads make it {head_size}: remove it")
    file.only("is_causal", True, "the decoder's tokens never see later ones: use transformers")
    file.only("quantization_config", None, "the decoder reads no quantised files: use the original model")
    rotary, rotary_base = _rotary(file, head_size)
    has_start = file.get("bos_token_id", None) is not None
    config = Config(
        layers=file.whole("num_hidden_layers"),
        heads=heads,
        head_size=head_size,
        inner=file.whole("intermediate_size"),
        vocabulary=file.whole("vocab_size"),
        rotary=rotary,
        rotary_base=rotary_base,
        parallel_residual=file.flag("use_parallel_residual", True),
        activation=_activation(file),
        eps=file.number("layer_norm_eps", 1e-5, 0, 1),
        context=file.whole("max_position_embeddings", 2048),
        start_token=file.whole("bos_token_id", least=0) if has_start else None,
        end_tokens=_end_tokens(file),
    )
    return JsonConfig(config, file.flag("tie_word_embeddings", False), file.flag("attention_bias", True))


def read_config_ini(path: Path) -> tuple[Config, torch.dtype]:
    """FasterTransformer's [gptneox] section, and the type of the arrays beside it."""
    file = Settings(path, _parse_ini(path))
    kind = str(file.get("weight_data_type"))
    if kind not in _INI_DTYPES:
        file.expected("weight_data_type", "fp32 or fp16")
    head_size = file.whole("size_per_head")
    vocabulary = file.whole("vocab_size")
    rotary = file.whole("rotary_embedding", least=0, most=head_size)
    if rotary % 2:
        file.expected("rotary_embedding", "even")
    config = Config(
        layers=file.whole("num_layer"),
        heads=file.whole("head_num"),
        head_size=head_size,
        inner=file.whole("inter_size"),
        vocabulary=vocabulary,
        rotary=rotary,
        parallel_residual=file.flag("use_gptj_residual", True),
        activation="gelu_tanh",  # the format records none: this is the one that its engine has
        start_token=file.whole("start_id", least=0, most=vocabulary - 1),
        end_tokens=(file.whole("end_id", least=0, most=vocabulary - 1),),
    )
    fixed = {  # keys of its other models, and of transformers, that people add by hand
        "gelu": ("activation_type", "hidden_act"),
        config.eps: ("layernorm_eps", "layer_norm_eps"),
        config.rotary_base: ("rotary_emb_base", "rope_theta"),
    }
    for value, keys in fixed.items():
        for key in keys:
            file.only(key, value, f"this format always has {value}: load the model's transformers folder")
    return config, _INI_DTYPES[kind]


def _rotary(file: Settings, head_size: int) -> tuple[int, float]:
    """How many features of a head are rotated, and the base of the angles. Each has had three spellings."""
    section = "rope_scaling" if file.get("rope_scaling", None) else "rope_parameters"
    values = file.get(section, None) or {}
    if not isinstance(values, dict):
        file.expected(section, "an object or null")
    rope = Settings(file.path, values, f"{section}.")
    for key in "rope_type", "type":
        rope.only(
            key, "default", "that scales its rotary angles, which the decoder does not do: use transformers"
        )
    for key in values:
        if key not in _ROPE_KEYS:
            rope.only(key, None, "the decoder has only plain rotary angles: use transformers")
    fraction = rope.number("partial_rotary_factor", file.number("rotary_pct", 0.25, 0, 1), 0, 1)
    base = rope.number("rope_theta", file.number("rotary_emb_base", 10000, 1, 1e30), 1, 1e30)
    # Some versions of transformers heed these two, and others ignore them.
    file.only("partial_rotary_factor", fraction, f"rotary_pct or {section} has {fraction}: make them agree")
    file.only("rope_theta", base, f"rotary_emb_base or {section} has {base}: make them agree")
    rotary = int(head_size * fraction)
    if rotary % 2:
        key = f"{section}.partial_rotary_factor" if "partial_rotary_factor" in values else "rotary_pct"
        file.refuse(key, f"rotates {rotary} of a head's {head_size} features, and must rotate an even number")
    return rotary, base


def _activation(file: Settings) -> str:
    name = str(file.get("hidden_act", "gelu"))
    known = [*ACTIVATIONS, *_SYNONYMS]
    if name not in known:
        file.refuse(
            "hidden_act", f"is the activation {reprlib.repr(name)}, which is not one of {', '.join(known)}"
        )
    return _SYNONYMS.get(name, name)


def _end_tokens(file: Settings) -> tuple[int, ...]:
    value = file.get("eos_token_id", None)
    if value is None:
        return ()
    tokens: list = value if isinstance(value, list) else [value]
    if not all(type(token) is int and token >= 0 for token in tokens):
        file.expected("eos_token_id", "a whole number from 0 up, a list of them, or null")
    return tuple(tokens)


def _parse_json(path: Path) -> dict[str, object]:
    repeated: list[str] = []

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        values = dict(pairs)
        repeated.extend(key for key, value in pairs if value is not values[key] and value != values[key])
        return values

    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is missing or is not a JSON object ({error}). {AGAIN}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} is not a JSON object. {AGAIN}")
    if repeated:
        raise ValueError(f"in {path}, {repeated[0]} is given twice, with different values: keep one")
    return values


def _parse_ini(path: Path) -> dict[str, object]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        parser.read_string(path.read_text("utf-8-sig"), path.name)
    except configparser.DuplicateOptionError as error:
        raise ValueError(
            f"in {path}, {error.option} is given twice (line {error.lineno}): keep one"
        ) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None
    except (OSError, configparser.Error) as error:
        raise ValueError(
            f"{path} cannot be read as lines of 'key = value' under [gptneox]: {error}"
        ) from None
    if "gptneox" not in parser:
        raise ValueError(f"{path} has the sections {parser.sections()}, and the decoder runs only [gptneox]")
    return {key: _typed(text) for key, text in parser["gptneox"].items()}


def _typed(text: str) -> object:
    """In an ini file every value is text: this is what it would be in JSON."""
    for kind in int, float:
        with suppress(ValueError):
            return kind(text)
    return configparser.ConfigParser.BOOLEAN_STATES.get(text.lower(), text.lower())
