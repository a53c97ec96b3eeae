"""The public API: tests/public_api.txt has a line for each promise, and no released promise is broken.

After adding to the API on purpose, run this file with UPDATE_SNAPSHOT=1.
"""

import ast
import copy
import importlib
import inspect
import os
import re
from inspect import Parameter
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import GPTNeoXConfig

import lablib
from lablib import Mesh, Schedule

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests/public_api.txt"
RELEASED = ROOT / "tests/data/public_api-c56c3ac.txt"
MODULES = [
    "lablib",
    "lablib.comm",
    "lablib.sharding.patterns",
    "lablib.policies.rules",
    "lablib.widgets",
    "lablib.exercises",
    "lablib.kernels",
]

# What the manual tells users to read, beyond what the classes in an `__all__` declare. Each key says how a user gets
# the value: `f()` is what f returns, and `x[]` is an item of x. The members are looked up on a real value, so it does
# not matter where its class lives or how it stores them. Add only what the manual documents: each is kept for ever.
DOCUMENTED = {
    "lablib.Cluster": ["device", "size"],
    "lablib.Decoder": ["bytes_per_token", "device", "kernels", "nbytes", "share", "tokenizer"],
    "lablib.Decoder.new_batch()": ["feed", "free_slots", "lengths", "rewind"],
    "lablib.Decoder.share": ["heads", "inner", "layers", "vocabulary"],
    "lablib.Decoder.tokenizer": ["encode", "encode_chat"],
    "lablib.Deployment.memory[]": ["activations", "gradients", "optimizer", "weights"],
    "lablib.FeatureParallelEmbedding": ["embedding_dim", "num_embeddings"],
    "lablib.Pipeline": ["spans"],
    "lablib.Pipeline.spans[]": ["action", "end", "start"],
    "lablib.Policy.preview()": ["backward", "forward", "layouts", "nbytes"],
    "lablib.RankError": ["rank"],
    "lablib.Schedule.rows[][]": ["kind", "microbatch", "stage"],
    "lablib.Simulation.spans[][]": ["action", "end", "start"],
    "lablib.Stages": ["model"],
    "lablib.VocabParallelEmbedding": ["embedding_dim", "num_embeddings", "own_ids"],
    "lablib.calibrate()": ["alpha", "beta", "link"],
    "lablib.comm.LINKS[]": ["alpha", "beta"],
    "lablib.comm.Trace.regions[]": ["end", "name", "start"],
    "lablib.estimate_memory()": ["activations", "gradients", "optimizer", "weights"],
    "lablib.plan_decoding()": ["dropped"],
    "lablib.verify()": ["cause", "first", "passed"],
    "lablib.widgets.draw()": ["png"],
    "lablib.widgets.layout_explorer()": ["controls", "picture"],
    "lablib.widgets.layout_explorer().picture": ["png"],
}


@pytest.fixture(scope="module")
def examples(clusters):
    """A value for each key of DOCUMENTED, got through public calls only."""
    widgets = importlib.import_module("lablib.widgets")
    mesh = Mesh(tp=1)
    model = nn.Sequential(nn.Linear(2, 2)).to(lablib.device())
    x = torch.ones(1, 2, device=lablib.device())
    findings = lablib.verify(copy.deepcopy(model), model, x)
    preview = lablib.Policy({"0": lablib.rules.Column()}).preview(model, Mesh(tp=2))

    schedule = Schedule.gpipe(1, 1)
    stages = lablib.split_stages(model, mesh)
    pipeline = lablib.Pipeline(stages, schedule, nn.functional.mse_loss)
    pipeline.step(x, target=x)

    neox = GPTNeoXConfig(num_hidden_layers=1)
    plans = lablib.plan_decoding(neox, 1, batch=1, length=1)
    decoder = lablib.Decoder.from_pretrained("EleutherAI/pythia-14m", kernels="torch")
    explorer = widgets.layout_explorer()
    with lablib.trace() as record, record.region("all"):
        pass
    return {
        "lablib.Cluster": clusters(2),
        "lablib.Decoder": decoder,
        "lablib.Decoder.new_batch()": decoder.new_batch(1, 1),
        "lablib.Decoder.share": decoder.share,
        "lablib.Decoder.tokenizer": decoder.tokenizer,
        "lablib.Deployment.memory[]": plans[0].memory[0],
        "lablib.FeatureParallelEmbedding": lablib.FeatureParallelEmbedding(2, 2, mesh["tp"]),
        "lablib.Pipeline": pipeline,
        "lablib.Pipeline.spans[]": pipeline.spans[0],
        "lablib.Policy.preview()": preview,
        "lablib.RankError": lablib.RankError(0, "it failed"),
        "lablib.Schedule.rows[][]": schedule.rows[0][0],
        "lablib.Simulation.spans[][]": schedule.simulate().spans[0][0],
        "lablib.Stages": stages,
        "lablib.VocabParallelEmbedding": lablib.VocabParallelEmbedding(2, 2, mesh["tp"]),
        "lablib.calibrate()": lablib.calibrate(mesh),
        "lablib.comm.LINKS[]": lablib.comm.LINKS["nvlink"],
        "lablib.comm.Trace.regions[]": record.regions[0],
        "lablib.estimate_memory()": lablib.estimate_memory(neox, mesh, tokens=1),
        "lablib.plan_decoding()": plans,
        "lablib.verify()": findings,
        "lablib.widgets.draw()": widgets.draw(mesh),
        "lablib.widgets.layout_explorer()": explorer,
        "lablib.widgets.layout_explorer().picture": explorer.picture,
    }


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def member_signature(cls, name):
    """A method's signature. Any other member has none, so a field, a property and an attribute look alike."""
    member = getattr(cls, name, None)
    if inspect.isroutine(member) and callable(member):
        return signature(member)
    return ""


def declared_members(cls):
    """The public names that our own classes declare, leaving out those inherited from torch or Python."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("lablib"):
            names.update(vars(base), inspect.get_annotations(base))
    return sorted(name for name in names if not name.startswith("_"))


def declared_api():
    """Each name in an `__all__` and each member that its class declares, with its signature if it has one."""
    api = {}
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            label = f"{module_name}.{name}"
            thing = getattr(module, name)
            if inspect.isclass(thing):
                api[label] = signature(thing.__init__) if inspect.isfunction(thing.__init__) else ""
                for member in declared_members(thing):
                    api[f"{label}.{member}"] = member_signature(thing, member)
            else:
                api[label] = signature(thing) if callable(thing) else ""
    return api


@pytest.fixture(scope="module")
def api(examples):
    """Today's API, from each name to its signature. A documented member that has gone is left out."""
    documented = {}
    for label, members in DOCUMENTED.items():
        value = examples[label]
        for member in members:
            if hasattr(value, member):
                documented[f"{label}.{member}"] = member_signature(type(value), member)
    # A documented member keeps its place at the end, whether or not its class declares it too.
    declared = {name: text for name, text in declared_api().items() if name not in documented}
    return declared | documented


def test_the_api_is_the_one_in_the_snapshot(api):
    lines = [name + text for name, text in api.items()]
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT.write_text("\n".join(lines) + "\n")
    assert lines == SNAPSHOT.read_text().splitlines()


def test_every_documented_member_exists_and_is_in_the_manual(examples):
    """Unlike the snapshot, this cannot be mended by UPDATE_SNAPSHOT=1."""
    prose = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    for label, members in DOCUMENTED.items():
        for member in members:
            assert hasattr(examples[label], member), f"{label}.{member} has gone"
            assert re.search(rf"[`.]{member}[`(.]", prose), f"the manual does not mention {label}.{member}"


def parse_signature(text):
    """The signature that prints as `text`, with each default kept as its source code."""
    source = f"def f{text}: pass".replace("<factory>", "factory")
    arguments = ast.parse(source).body[0].args

    def parameter(argument, kind, default=None):
        return Parameter(argument.arg, kind, default=ast.unparse(default) if default else Parameter.empty)

    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = []
    for argument, default in zip(positional, defaults):
        kind = Parameter.POSITIONAL_OR_KEYWORD if argument in arguments.args else Parameter.POSITIONAL_ONLY
        parameters.append(parameter(argument, kind, default))
    if arguments.vararg:
        parameters.append(parameter(arguments.vararg, Parameter.VAR_POSITIONAL))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults):
        parameters.append(parameter(argument, Parameter.KEYWORD_ONLY, default))
    if arguments.kwarg:
        parameters.append(parameter(arguments.kwarg, Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


def extreme_calls(accepted):
    """The shortest call that a signature accepts, and the longest, by position and by keyword.

    Each argument's value is its parameter's name, which shows where another signature would put it.
    """
    everything = list(accepted.parameters.values())
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = [p for p in everything if p.default is p.empty and p.kind not in variadic]
    for parameters in required, everything:
        for by_position in True, False:
            args = []
            kwargs = {}
            for p in parameters:
                if p.kind is p.VAR_POSITIONAL:
                    if by_position:
                        args.append(p.name)
                elif p.kind is p.VAR_KEYWORD:
                    kwargs["any_other_keyword"] = p.name
                elif p.kind is p.POSITIONAL_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and by_position):
                    args.append(p.name)
                else:
                    kwargs[p.name] = p.name
            yield args, kwargs


def keeps_every_call(old_text, new_text):
    """Does each call of the old signature still bind, and give every old parameter the same value?"""
    old = parse_signature(old_text)
    new = parse_signature(new_text)
    for args, kwargs in extreme_calls(old):
        before = old.bind(*args, **kwargs)
        try:
            after = new.bind(*args, **kwargs)
        except TypeError:
            return False
        before.apply_defaults()
        after.apply_defaults()
        if any(after.arguments.get(name) != value for name, value in before.arguments.items()):
            return False
    return True


def test_every_released_line_still_holds(api):
    broken = []
    for line in RELEASED.read_text().splitlines():
        name = re.match(r"(\(\)\.|[^(])*", line)[0]  # up to the signature; "()." is part of a name
        old = line.removeprefix(name)
        if name not in api:
            broken.append(f"{name} has gone")
        elif old and not (api[name] and keeps_every_call(old, api[name])):
            broken.append(f"{line} has become {name}{api[name]}")
    assert broken == []


@pytest.mark.parametrize(
    "old, new, kept",
    [
        ("(a, b=1)", "(a, b=1, *, c=None)", True),
        ("(a, *, b)", "(a, b=1)", True),
        ("(a, /, *args, **kwargs)", "(a, /, *args, b=1, **kwargs)", True),
        ("(a, b=<factory>)", "(a, b=<factory>)", True),
        ("(a, b=1)", "(a, b=1, *, c)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, c=0, b=1)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b)", "(a, c)", False),
        ("(a, b)", "(a, b, /)", False),
        ("(a, *args)", "(a, b=1, *args)", False),
        ("(a, **options)", "(a)", False),
    ],
)
def test_which_changes_of_a_signature_keep_its_calls(old, new, kept):
    assert keeps_every_call(old, new) == kept
