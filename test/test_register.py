"""Registered classes arrive as themselves, and a receiver builds no others."""

import collections
import dataclasses
import enum
import sys
import typing

import pytest
import torch
from expecttest import assert_expected_inline
from peers import filled, holds
from registered_classes import (
    Batch,
    Output,
    PerRow,
    Recipe,
    Rounding,
    Scaled,
    Tagged,
    TaggedParameter,
)
from torch import nn
from torch.utils import _pytree as pytree

import torch_ipcrc as ipcrc

for kind in Batch, Output, Scaled, Tagged, TaggedParameter:
    ipcrc.register(kind)


def round_trip(obj):
    return ipcrc.receive(ipcrc.share(obj))


def test_each_form_arrives_in_another_process_on_the_same_memory(device, spawn):
    tensors = [filled(7, device) for _ in range(4)]
    recipe = Recipe(Rounding.UP, PerRow(-1))
    scaled = Scaled(tensors[1], tensors[1][:1], recipe, torch.bfloat16)
    sent = Batch(tensors[0], Output(scaled=scaled, tagged=tensors[2].as_subclass(Tagged)))
    sent.extra["plain"] = tensors[3]
    spawn().run(
        """
        from registered_classes import *
        for kind in Batch, Output, Scaled, Tagged:
            ipcrc.register(kind)
        got = ipcrc.receive(ticket)
        scaled, tagged, plain = got.extra.values()
        assert list(map(type, [got, got.extra, scaled, tagged])) == [Batch, Output, Scaled, Tagged]
        assert scaled.dtype is torch.bfloat16 and type(scaled.recipe) is Recipe
        assert scaled.recipe.rounding is Rounding.UP and scaled.recipe.grouping == PerRow(-1)
        for tensor in got.tokens, scaled.codes, tagged, plain:
            tensor.fill_(8)
        finish(plain.device)
        """,
        ticket=ipcrc.share(sent),
    )
    assert all(holds(tensor, 8) for tensor in tensors)


def test_register_returns_its_class_and_can_be_repeated():
    for kind in Batch, Batch, dict, torch.dtype, torch.Size, torch.return_types.max, nn.Parameter:
        assert ipcrc.register(kind) is kind
    assert round_trip([Batch(1), torch.Size([2])]) == [Batch(1), (2,)]


@pytest.mark.parametrize("option", ["eq", "frozen", "slots", "kw_only"])
def test_a_dataclass_arrives_as_it_was_and_is_not_initialized_again(option):
    @ipcrc.register
    @dataclasses.dataclass(**{option: True})
    class Step(typing.Generic[typing.AnyStr]):
        count: int
        factor: dataclasses.InitVar[int]
        derived: int = dataclasses.field(init=False)
        unset: int = dataclasses.field(init=False)

        def __post_init__(self, factor):
            object.__setattr__(self, "count", self.count + 1)
            object.__setattr__(self, "derived", self.count * factor)

    got = round_trip(Step[str](count=1, factor=5))
    assert (type(got), got.count, got.derived, hasattr(got, "unset")) == (Step, 2, 10, False)


def test_attributes_that_are_not_fields_arrive_too_and_a_repeat_is_one_object():
    batch = Batch(torch.ones(1))
    batch.note = "kept"
    first, second, kind = round_trip([batch, batch, Batch])
    assert first is second and first.note == "kept" and kind is Batch


def test_enums_and_named_tuples_keep_their_classes_once_registered():
    level, access = enum.IntEnum("Level", "LOW"), enum.IntFlag("Access", "READ WRITE")
    point = collections.namedtuple("Point", "x y")
    sent = [level.LOW, access.READ | access.WRITE, access(0), point(1, 2)]
    assert not set(map(type, round_trip(sent))) & {level, access, point}
    for kind in level, access, point:
        ipcrc.register(kind)
    got = round_trip(sent)
    assert got == sent and list(map(type, got)) == list(map(type, sent))
    assert round_trip({level.LOW: 1}).popitem()[0] is level.LOW


def test_a_dataclass_that_is_a_pytree_node_travels_as_that_node():
    @dataclasses.dataclass
    class Cached:
        value: int
        cache: object = None

    pytree.register_pytree_node(Cached, lambda c: ([c.value], None), lambda v, _: Cached(*v))
    assert round_trip(ipcrc.register(Cached)(1, cache=set())) == Cached(1)


def test_a_dataclass_that_is_a_pytree_constant_travels_as_a_dataclass():
    config = dataclasses.make_dataclass("Config", ["bits"], frozen=True)
    pytree.register_constant(config)
    assert round_trip(ipcrc.register(config)(4)) == config(4)


def test_an_unregistered_node_that_is_a_dict_arrives_as_a_dict():
    assert type(round_trip(type("Other", (Output,), {})(a=1))) is collections.OrderedDict


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_subclass_stays_a_parameter_and_keeps_its_attributes(requires_grad):
    scaled = Scaled(torch.ones(2), torch.ones(1, requires_grad=True) * 2)
    scaled._is_param, scaled.requires_grad = True, requires_grad
    sent = [
        scaled,
        nn.Parameter(torch.ones(2).as_subclass(Tagged), requires_grad),
        TaggedParameter(torch.ones(2), requires_grad),
    ]
    sent[1].axis = sent[2].axis = 1
    got = round_trip(sent)
    for one, kind in zip(got, [Scaled, Tagged, TaggedParameter], strict=True):
        assert type(one) is kind and isinstance(one, nn.Parameter)
        assert one.is_leaf and one.requires_grad == requires_grad
    assert got[1].axis == got[2].axis == 1 and got[2].data_ptr() == sent[2].data_ptr()


def test_a_receiver_that_lacks_the_class_imports_nothing_and_spends_nothing(spawn):
    peer = spawn()
    peer.run(ticket=ipcrc.share([filled(7, "cpu"), Batch(filled(7, "cpu"))]))

    def refusal(source):
        with pytest.raises(ipcrc.IpcError) as raised:
            peer.run(f"{source}; ipcrc.receive(ticket)")
        assert [block.unopened for block in ipcrc.holders()] == [1, 1]
        return str(raised.value)

    make = "ipcrc.register(dataclasses.dataclass(type('Batch', (), {'__module__': %r})))"
    lines = [refusal("import dataclasses")]
    assert not peer.get("'registered_classes' in sys.modules")
    lines += (
        refusal(make % "peers"),
        refusal("import registered_classes;" + make % Batch.__module__),
    )
    assert_expected_inline(
        "\n".join(lines),
        """\
this ticket holds a registered_classes.Batch, which this process has not registered. Call torch_ipcrc.register(Batch) here too, and receive it again.
this ticket holds a registered_classes.Batch, which this process has not registered. It has peers.Batch: register the class from the same module on both sides, and receive it again.
this ticket's registered_classes.Batch could not be rebuilt (TypeError: its fields are (tokens, extra) in the sender, and () here). Use the same definition of the class on both sides.""",
    )
    assert peer.get(
        "ipcrc.register(registered_classes.Batch) and holds(ipcrc.receive(ticket)[0], 7)"
    )


def test_a_class_of_the_main_script_is_the_same_in_a_spawned_child(spawn):
    define = (
        "import dataclasses; Step = ipcrc.register(dataclasses.dataclass(type('Step', (), %r)))"
    )
    parent, child = spawn(), spawn()
    for peer, module in (parent, "__main__"), (child, "__mp_main__"):
        peer.run(define % {"__module__": module})
    for sender, receiver in (parent, child), (child, parent):
        assert receiver.get("ipcrc.receive(k) == Step()", k=sender.get("ipcrc.share(Step())"))


def test_what_cannot_travel_is_explained_and_changes_nothing():
    def define():
        return dataclasses.make_dataclass("Twice", [], namespace={"__module__": __name__})

    tensor, loop = torch.ones(3), Batch(None)
    loop.extra = loop
    opaque = type("Opaque", (torch.Tensor,), {"__torch_dispatch__": classmethod(print)})
    old, _ = ipcrc.register(define()), ipcrc.register(define())
    calls = [
        lambda: ipcrc.register(Batch(1)),
        lambda: ipcrc.register(nn.ReLU),
        lambda: ipcrc.register(opaque),
        lambda: ipcrc.share([tensor, torch.Tensor._make_wrapper_subclass(opaque, [1])]),
        lambda: ipcrc.share({"a": Batch(tensor, [type("Child", (Batch,), {})(1)])}),
        lambda: ipcrc.share(Output(a=tensor, b=Scaled(tensor, tensor, sys))),
        lambda: ipcrc.share(Scaled(tensor, tensor, PerRow(enum.IntEnum("Axis", "X").X))),
        lambda: ipcrc.share(Batch(tensor, torch.ones(1, requires_grad=True) * 2)),
        lambda: ipcrc.share([tensor, loop]),
        lambda: ipcrc.share([tensor, old()]),
    ]
    lines = []
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError)) as raised:
            call()
        lines.append(f"{raised.typename}: {raised.value}".replace("types.", f"{__name__}."))
    assert_expected_inline(
        "\n".join(lines),
        """\
TypeError: register() takes a class, and got an instance of Batch.
TypeError: register() can't take ReLU apart. Make it a dataclass, or a node of PyTorch's pytree, before the call: as a decorator, register goes above the others.
TypeError: Opaque has a __torch_dispatch__, so its data may lie in other tensors. Give it __tensor_flatten__ and __tensor_unflatten__.
TypeError: obj[1] is of type Opaque, a tensor subclass with no __tensor_flatten__ and __tensor_unflatten__. Add those and register it, or send the plain tensors in it.
TypeError: obj['a'].extra[0] is of type Child, which is not registered. Call torch_ipcrc.register(Child) here and in each receiver.
TypeError: obj.<children>[1].<context>['recipe'] is of type module, which share() can't send. It takes tensors, plain values, dicts, lists, tuples and what torch_ipcrc.register() takes; for a module, pass its state_dict().
TypeError: obj has the enum Axis in its context, which is not registered. Call torch_ipcrc.register(Axis) here and in each receiver.
RuntimeError: obj.extra is part of an autograd graph, which can't cross processes. Send its detach().
ValueError: share() takes 100 levels of nesting, and this has more, or contains itself. Flatten it.
TypeError: another class has since been registered as test_register.Twice, and a receiver would build that one. Make the object again from the new class, or give each class its own name.""",
    )
    assert not tensor.is_shared() and ipcrc.holders() == []


def test_a_class_that_cannot_rebuild_itself_is_refused_by_the_sender(monkeypatch):
    monkeypatch.setattr(Scaled, "__tensor_unflatten__", lambda *_: 1 / 0)
    with pytest.raises(ValueError, match="could not rebuild") as raised:
        ipcrc.share(Scaled(torch.ones(1), torch.ones(1)))
    assert "Scaled could not be rebuilt (ZeroDivisionError" in str(raised.value.__cause__)
