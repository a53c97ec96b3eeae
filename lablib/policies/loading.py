"""Load a pretrained model straight into shards: build it with no weights, split that, and read only our blocks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..comm import Mesh, world
from ..layers.record import Record
from ..pipeline.schedule import Schedule
from ..sharding.parameters import set_data
from ..sharding.placement import layout_of
from .engine import check_mesh, split_over_tp
from .hub import SAFETENSORS, cached_or_download, weight_files
from .rules import Rule
from .stages import split_stages

_FILES = ["config.json", "generation_config.json", *SAFETENSORS]
_OLD_NAMES = {
    "lm_head.weight": "embed_out.weight",
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
}


def load_sharded(
    name_or_folder: str | Path,
    mesh: Mesh,
    *,
    model_class: Any = None,
    dtype: torch.dtype = torch.float32,
    policy: Mapping[str, Rule] | None = None,
    gather_logits: bool = True,
    schedule: Schedule | None = None,
    sizes: Sequence[Any] | None = None,
) -> Any:
    """As `parallelize(model_class.from_pretrained(...), mesh)`, on `device()`, but no rank ever holds the whole model.

    With a "pp" axis, a `schedule` or `sizes`, it is as `split_stages` instead, and gives this rank's stages.
    It reads safetensors, in one file or many. `model_class` defaults to the one that the config names.
    """
    check_mesh(mesh, "load_sharded", ("dp", "tp", "pp"))
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is a floating-point torch.dtype, such as torch.bfloat16; got {dtype!r}")
    folder = _folder(name_or_folder)
    model = _without_weights(folder, model_class)
    with ExitStack() as files:
        stored = _open(folder, files)
        keys = _find_keys(model, stored)
        if staged := mesh["pp"].size > 1 or schedule is not None or sizes is not None:
            stages = split_stages(
                model, mesh, schedule=schedule, sizes=sizes, policy=policy, gather_logits=gather_logits
            )
        else:
            split_over_tp(model, mesh, policy, gather_logits)
        for name, parameter in model.named_parameters():
            whole = stored[keys[name]].get_tensor(keys[name])  # mapped, not read
            set_data(
                parameter, layout_of(parameter).shard(whole).to(world.device(), _dtype(model, name, dtype))
            )
    model.to(world.device())  # the buffers
    if staged:
        return stages
    Record(model, mesh)
    return model


def _without_weights(folder: Path, model_class: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = model_class or getattr(transformers, (config.architectures or [""])[0], None)
    if model_class is None:
        raise ValueError(f"the config in {folder} names no class of transformers; pass model_class=")
    build = getattr(model_class, "from_config", model_class)  # the Auto classes have no constructor
    with nn.modules.module.register_module_parameter_registration_hook(_to_meta):  # buffers keep their values
        model = build(config).eval()
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _dtype(model: Any, name: str, wanted: torch.dtype) -> torch.dtype:
    """The output of T5's `wo` would overflow float16."""
    too_narrow = wanted == torch.float16 and set(model._keep_in_fp32_modules or ()) & set(name.split("."))
    return torch.float32 if too_narrow else wanted


def _to_meta(module: nn.Module, name: str, parameter: Any) -> Any:
    return parameter if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"))


def _folder(name_or_folder: str | Path) -> Path:
    folder = Path(name_or_folder).expanduser()
    is_name = isinstance(name_or_folder, str) and not name_or_folder.startswith((".", "/", "~"))
    if is_name and not folder.is_dir():
        folder = cached_or_download(str(name_or_folder), _FILES, _is_complete)
    if not (folder / "config.json").is_file():
        advice = "for a run saved by save_checkpoint, use load_checkpoint"
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a pretrained model; {advice}")
    return folder


def _is_complete(folder: Path) -> bool:
    return all(map(Path.exists, [folder / "config.json", *weight_files(folder, "model.safetensors")]))


def _open(folder: Path, files: ExitStack) -> dict[str, Any]:
    """For each stored tensor's key, its open file."""
    stored: dict[str, Any] = {}
    for path in weight_files(folder, "model.safetensors"):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            advice = "Download it again, or convert the model with save_pretrained."
            raise ValueError(f"{path} is missing or damaged ({error}). {advice}") from None
        stored |= dict.fromkeys(file.keys(), file)
    return stored


def _find_keys(model: Any, stored: dict[str, Any]) -> dict[str, str]:
    """The stored key of each parameter. The files, not the config, decide which weights are tied."""
    prefix, aliases = f"{model.base_model_prefix}.", dict[Tensor, list[str]]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)

    def key_of(name: str) -> str | None:
        older = [name.removesuffix(new) + old for new, old in _OLD_NAMES.items() if name.endswith(new)]
        forms = [key for form in (name, *older) for key in (form, form.removeprefix(prefix), prefix + form)]
        return next((key for key in forms if key in stored), None)

    keys = {}
    for parameter, names in aliases.items():
        if (first := next(filter(None, map(key_of, names)), None)) is None:
            raise ValueError(
                f"the checkpoint has no {names[0]}; is {type(model).__name__} the right model_class?"
            )
        if (shape := tuple(stored[first].get_slice(first).get_shape())) != parameter.shape:
            raise ValueError(
                f"{first} is stored as {shape}, but config.json makes it {tuple(parameter.shape)}"
            )
        for name in names:
            key = key_of(name) or first
            if key != first and not torch.equal(stored[key].get_tensor(key), stored[first].get_tensor(first)):
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(parameter)))
            keys[name] = key
    return keys
