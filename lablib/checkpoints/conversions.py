"""Files that store a weight under another name than the model's, or in pieces, as Mixtral's store their experts.

transformers keeps a list of these changes for each family, and `from_pretrained` applies it. We follow that list.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..transport.transformers_internals import weight_conversions
from .mapped import MappedTensor
from .reader import Reader


@dataclass
class _Recipe:
    """How one of the model's tensors is made. With no converter, it is just renamed."""

    converter: Any = None
    keys: dict[str | None, list[str]] = field(
        default_factory=dict
    )  # stored ones, by the pattern that they match


class ConvertedReader(Reader):
    """Has each stored tensor under its own key, and each that the model makes of them under the model's."""

    def __init__(self, stored: Reader, model: Any) -> None:
        super().__init__([])
        self._stored = stored
        self._recipes = _recipes(stored, model)
        self.shapes = dict(stored.shapes)
        for name in self._recipes:
            self.shapes[name] = tuple(self._make(name, values=False).shape)

    def map(self, key: str) -> MappedTensor:
        recipe = self._recipes.get(key)
        if recipe is None:
            return self._stored.map(key)
        if recipe.converter is None:
            return self._stored.map(recipe.keys[None][0])
        return MappedTensor([self._make(key, values=True)])

    def _make(self, name: str, *, values: bool) -> Tensor:
        def read(key: str) -> Tensor:
            return (
                self._stored.map(key).read()
                if values
                else torch.empty(self._stored.shapes[key], device="meta")
            )

        recipe = self._recipes[name]
        if recipe.converter is None:
            return read(recipe.keys[None][0])
        groups = [
            list(map(read, recipe.keys.get(pattern, []))) for pattern in recipe.converter.source_patterns
        ]
        try:
            for operation in recipe.converter.operations:
                if type(operation).__name__ == "MergeModulelist":
                    groups = [[torch.stack(group, operation.dim)] for group in groups]
                else:
                    groups = [[torch.cat([tensor for group in groups for tensor in group], operation.dim)]]
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"the checkpoint's pieces of {name} do not fit together: {error}") from None
        return groups[0][0]


def _recipes(stored: Reader, model: Any) -> dict[str, _Recipe]:
    renamings, converters = weight_conversions(model)
    prefix = f"{model.base_model_prefix}."
    wanted = {name.removeprefix(prefix) for name in model.state_dict()}
    recipes: dict[str, _Recipe] = {}
    for key in sorted(stored.shapes, key=_natural_order):
        name = key
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        name, converter, pattern = _converted(name, converters)
        if (converter is None and name == key) or name.removeprefix(prefix) not in wanted:
            continue
        if converter is not None:
            _check_operations(converter, name)
        recipes.setdefault(name, _Recipe(converter)).keys.setdefault(pattern, []).append(key)
    return recipes


def _converted(key: str, converters: list[Any]) -> tuple[str, Any, str | None]:
    """The name in the model, by the first converter that matches; that converter; and its pattern that matched."""
    for converter in converters:
        name, pattern = converter.rename_source_key(key)
        if pattern is not None:
            return name, converter, pattern
    return key, None, None


def _check_operations(converter: Any, name: str) -> None:
    for operation in converter.operations:
        if type(operation).__name__ not in ("MergeModulelist", "Concatenate"):
            raise ValueError(
                f"transformers makes {name} from the files by a {type(operation).__name__}, which load_sharded "
                "cannot do: use from_pretrained, and then parallelize or split_stages"
            )


def _natural_order(key: str) -> str:
    """Expert 2 comes before expert 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)
