"""A policy is a table from module patterns to rules. It can be read, extended and previewed with no ranks."""

import fnmatch
import html
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..comm import Mesh
from ..sharding.layout import Layout
from ..sharding.placement import is_split, whole_layout
from ..transport.groups import check_listable
from .machinery.parents import read_parents
from .rules import Rule, is_built_in


@dataclass(frozen=True, repr=False)
class Preview:
    """What a policy would do to one model on one mesh."""

    mesh: Mesh
    layouts: dict[str, Layout]  # of every parameter, a tied one once
    forward: dict[str, int]  # collectives over "tp" in one pass
    backward: dict[str, int]
    _owing: tuple[str, ...] = ()  # whole weights that see only a rank's heads, so their gradients owe a sum

    def nbytes(self, rank: int) -> int:
        return sum(layout.nbytes(rank) for layout in self.layouts.values())

    def __repr__(self) -> str:
        split = sum(bool(layout.spec.axes) for layout in self.layouts.values())
        sizes = [self.nbytes(rank) / 1e6 for rank in (0, self.mesh.size - 1)]
        return (
            f"{split} of {len(self.layouts)} parameters are split over {self.mesh}\n"
            f"the first rank holds {sizes[0]:,.1f} MB and the last {sizes[1]:,.1f} MB\n"
            f"forward: {self.forward}; backward: {self.backward}"
        )


class Policy(Mapping[str, Rule]):
    """`Policy({"*.mlp.up": rules.Column(), "*.mlp.down": rules.Row()})`. Extend one with `policy | {...}`.

    Patterns are shell-style, and match the names of `model.named_modules()`. If two match a module, the later wins.
    """

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError(f"a policy is a table such as {{'*.up': rules.Column()}}, not {rules!r}")
        if wrong := [pattern for pattern, rule in rules.items() if not isinstance(rule, Rule)]:
            raise TypeError(f"{wrong[0]!r} needs a rule, such as rules.Column(), not {rules[wrong[0]]!r}")
        self._rules = dict(rules)

    def match(self, model: nn.Module) -> dict[str, Rule]:
        """The rule of each module that has one."""
        names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
        matched: dict[str, Rule] = {}
        for pattern, rule in self.items():
            if not (found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
                raise ValueError(
                    f"the pattern {pattern!r} matches no module; compare with model.named_modules()"
                )
            matched |= dict.fromkeys(found, rule)
        return matched

    def preview(self, model: nn.Module, mesh: Mesh) -> Preview:
        """It needs no ranks, and `model` may be on the meta device. It raises what `parallelize` would raise."""
        matched, split = self.match(model), dict[str, Layout]()
        check_listable(mesh["tp"].size * len(matched), "blocks")
        for name, rule in matched.items():
            module = model.get_submodule(name)
            try:
                own = rule.layouts(module, getattr(model, "config", None), mesh["tp"])
                if is_built_in(rule):
                    rule._check(module, mesh["tp"])
                if any(is_split(getattr(module, key)) for key in own):
                    raise ValueError("its weights are split already")
            except ValueError as error:
                raise ValueError(f"{rule} cannot apply to {name}: {error}") from None
            split |= {f"{name}.{key}": layout for key, layout in own.items()}
        firsts: dict[int, tuple[str, Layout]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            layout = split.get(name) or whole_layout(parameter, mesh)
            if (first := firsts.setdefault(id(parameter), (name, layout)))[1] != layout:
                raise ValueError(
                    f"{first[0]} and {name} are one tied weight, so their rules must split it alike"
                )
        if mesh["tp"].size == 1:
            return Preview(mesh, dict(firsts.values()), {}, {})
        owing = read_parents(model, matched, split)
        calls = [rule.collectives() for rule in matched.values()] + [([], ["all_reduce"]) for _ in owing]
        forward, backward = (dict(Counter(op for both in calls for op in both[way])) for way in (0, 1))
        return Preview(mesh, dict(firsts.values()), forward, backward, tuple(owing))

    def __or__(self, more: Mapping[str, Rule]) -> "Policy":
        return Policy(self._rules | dict(more))

    def __getitem__(self, pattern: str) -> Rule:
        return self._rules[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{pattern:<{width}}  {rule}" for pattern, rule in self.items())

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left"><code>{}</code></td>'.format
        rows = (f"<tr>{cell(html.escape(p))}{cell(html.escape(repr(rule)))}</tr>" for p, rule in self.items())
        return f"<table>{''.join(rows)}</table>"


_registered: dict[str, Any] = {}


def register_policy(model_class: type | str, policy: Any) -> None:
    """Have `parallelize` use `policy` for a class and its subclasses. It may be a function from model to policy.

    Register it in the process that calls `parallelize`: on the ranks, not in the notebook.
    """
    if not isinstance(model_class, type | str):
        raise TypeError("register_policy takes the model's class, not the model: pass type(model)")
    policy = policy if callable(policy) else Policy(policy)
    _registered[model_class if isinstance(model_class, str) else model_class.__name__] = policy


def find_policy(model: nn.Module) -> Policy | None:
    found = for_class(_registered, model)
    return found if found is None else Policy(found(model) if callable(found) else found)


def policy_for(model: nn.Module) -> Policy:
    """The policy that `parallelize` would pick."""
    if (policy := find_policy(model)) is None:
        known = ", ".join(_registered)
        raise ValueError(
            f"there is no policy to split a {type(model).__name__}: pass policy=, or use one of {known}"
        )
    return policy


def for_class(table: dict[str, Any], model: nn.Module) -> Any:
    """By name, so that we need not import transformers to know its classes."""
    return next((table[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in table), None)
