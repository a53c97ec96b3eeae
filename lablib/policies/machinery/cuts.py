"""A module that is cut into stages is no longer called once, as a whole. So it must do nothing of its own."""

from collections.abc import Iterable

from torch import nn

from ...transport.torch_internals import module_hooks


def check_cut(model: nn.Module, names: Iterable[str]) -> None:
    """names: the modules whose forward methods the stages take apart, or stand in for."""
    for name in names:
        module = model.get_submodule(name)
        who = name or f"the {type(module).__name__}"
        forward = vars(module).get("forward", type(module).forward)
        if not _is_a_librarys(forward):
            raise ValueError(
                f"{who} has a forward method of its own, which stages would skip or repeat. Put that work "
                "into one of its layers, or make Stages by hand."
            )
        if not all(map(_is_a_librarys, module_hooks(module).values())):
            raise ValueError(
                f"{who} has a hook, which stages would skip or repeat. Put it on one of its layers."
            )


def _is_a_librarys(function: object) -> bool:
    origin = getattr(getattr(function, "func", function), "__module__", None) or ""
    return origin.startswith(("torch.nn.modules.", "transformers.", "lablib."))
