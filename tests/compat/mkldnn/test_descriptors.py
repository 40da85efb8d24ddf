"""Descriptors, primitive descriptors and attributes, mostly through `convolution_backward_data`."""

import copy
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
import tilewright.compat.mkldnn as dnn
from tests.support.mkldnn import (
    CPU,
    Convolution,
    Pooling,
    attributes,
    backward_pd,
    each_pd,
    forward_pd,
    holding,
    md,
    run,
)
from tilewright.compat.mkldnn import convolution_backward_data as backward_data
from tilewright.compat.mkldnn import convolution_backward_weights as backward_weights
from tilewright.compat.mkldnn import convolution_forward as forward
from tilewright.compat.mkldnn import memory

LAYER = Convolution((2, 8, 6, 6), (16, 8, 3, 3), (2, 16, 6, 6))
TENSORS = md(LAYER.src), md(LAYER.weights), md(LAYER.dst)
POOLING = Pooling("pooling_max", (1, 2, 4, 4), (1, 2, 2, 2), (2, 2), (2, 2), (0, 0), (0, 0))
ONES = (1, 1)
SAVED = Path(__file__).with_name("saved_version_1.jsonl")


def formats_of(pd):
    return [each.desc().format.name for each in each_pd(pd, "input_pd") + each_pd(pd, "output_pd")]


def test_the_overloads_of_a_descriptor_agree():
    desc = backward_data.desc(dnn.convolution_direct, *TENSORS, ONES, (0, 0), ONES, ONES, dnn.zero)
    named = dict(zip(["diff_src_desc", "weights_desc", "diff_dst_desc"], TENSORS, strict=True))
    braces = [(list(tensor.dims), memory.f32, memory.any) for tensor in TENSORS]

    assert {desc} == {
        backward_data.desc("convolution_direct", *TENSORS, ONES, ONES, ONES, dnn.padding_kind.zero),
        backward_data.desc("convolution_direct", *braces, [1, 1], np.array(ONES)),
        backward_data.desc(algorithm="convolution_direct", **named, strides=ONES, padding_l=ONES),
    }
    assert (desc.data.strides, desc.dilates, desc.weights_desc) == (ONES, (0, 0), TENSORS[1])
    with pytest.raises(AttributeError, match="cannot change"):
        desc.strides = (2, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strides": (0, 1)}, "strides must be at least 1"),
        ({"strides": (1, 1, 1)}, "each of the 2 spatial axes"),
        ({"strides": 1}, "strides must list 2 integers"),
        ({"dilates": (-1, 0)}, "dilates must be at least 0"),
        ({"dilates": (1, 1)}, r"span \(5, 5\).* give \(2, 16, 4, 4\). A dilation of 0 is dense"),
        ({"dilates": (9, 9)}, "leave no room"),
        ({"padding_l": (-1, 3)}, "padding_l must be at least 0"),
        ({"padding_l": (3, 3), "padding_r": (-1, -1)}, "must crop less than the strides"),
        ({"weights": (3, 3, 8, 16)}, "has 8 channels, but the weights .* take 3"),
        ({"weights": (16, 8, 3)}, r"\(G, O, I, ...\)"),
        ({"weights": (2, 8, 8, 3, 3)}, "take 16"),
        ({"dst": (1, 16, 6, 6)}, "the same N"),
        ({"algorithm": dnn.pooling_max}, "must be one of convolution_auto"),
    ],
)
def test_a_wrong_problem_is_refused(changes, message):
    with pytest.raises(ValueError, match=message) as caught:
        replace(LAYER, **changes).backward(backward_data)

    assert caught.value.status == dnn.status.invalid_arguments
    assert caught.value.message.startswith("convolution_backward_data.desc: ")


def test_wrong_arguments_are_answered_with_the_right_ones():
    desc, hint = backward_data.desc("convolution_auto", *TENSORS, ONES, ONES), LAYER.forward()
    pd = backward_data.primitive_desc(desc, CPU, hint)
    dy, w, dx = map(memory, each_pd(pd, "input_pd") + each_pd(pd, "output_pd"))
    plain = memory((md(LAYER.dst, "f32", "nchw"), CPU))
    mistakes = {
        "diff_src_desc, weights_desc": lambda: backward_data.desc("convolution_auto", *TENSORS),
        r"\['stride'\]": lambda: backward_data.desc("convolution_auto", *TENSORS, stride=ONES),
        r"use its \.desc\(\)": lambda: backward_data.desc(
            "convolution_auto", hint.src_primitive_desc(), *TENSORS[1:], ONES, ONES
        ),
        "prop_kind must be one of": lambda: forward.desc("convolution_auto", *TENSORS, ONES, ONES),
        r"\[attr,\] engine, hint_fwd_pd": lambda: backward_data.primitive_desc(desc, CPU),
        "desc must be of type convolution_forward.desc": lambda: forward.primitive_desc(desc, CPU),
        r"3 memories \(diff_dst, weights, diff_src\), got 2": lambda: backward_data(pd, dy, dx),
        "The order is diff_dst, weights": lambda: backward_data(pd, dx, w, dy),
        "nchw.*needs.*nhwc.*Reorder it first": lambda: backward_data(pd, plain, w, dx),
        "convolution_backward_data.primitive_desc": lambda: backward_data(hint, dy, w, dx),
    }
    for message, make in mistakes.items():
        with pytest.raises(dnn.error, match=message):
            make()


def test_any_follows_the_hint_then_the_other_data():
    given = replace(LAYER, formats=("nchw", "ihwo", "chwn"))
    half_given = replace(LAYER, formats=("nchw", "any", "any"))

    assert formats_of(LAYER.forward(bias="f32")) == ["nhwc", "oihw", "x", "nhwc"]
    assert formats_of(half_given.forward(mode="forward_inference")) == ["nchw", "hwio", "nchw"]
    hint = given.forward()
    assert formats_of(LAYER.backward(backward_data, hint=hint)) == ["chwn", "ihwo", "nchw"]
    assert formats_of(LAYER.backward(backward_weights, hint=hint)) == ["nchw", "chwn", "ihwo"]
    assert formats_of(given.backward(backward_data, hint=LAYER.forward())) == [
        "chwn",
        "ihwo",
        "nchw",
    ]


def test_a_hint_for_another_problem_is_refused():
    shifted = replace(LAYER, padding_l=(2, 1), padding_r=(0, 1)).forward()
    with pytest.raises(
        dnn.error, match=r"another problem: it has padding_l \(2, 1\), not \(1, 1\)"
    ):
        LAYER.backward(backward_data, hint=shifted)
    with pytest.raises(dnn.error, match=r"must be of type convolution_forward\.primitive_desc"):
        LAYER.backward(backward_data, hint=POOLING.forward())
    with pytest.raises(dnn.error, match="it has algorithm pooling_avg_exclude_padding"):
        POOLING.backward(replace(POOLING, algorithm="pooling_avg").forward())
    for hint in (None, POOLING.forward(mode=dnn.forward_scoring)):
        with pytest.raises(dnn.error, match="reads a workspace"):
            POOLING.backward(hint)


def test_queries():
    pd, biased = LAYER.backward(backward_data), LAYER.forward(bias="f32")
    dy, w, dx = (pd.query_mpd(what) for what in ("diff_dst_pd", dnn.weights_pd, "diff_src_pd"))

    assert (dy, w) == (pd.diff_dst_primitive_desc(), pd.weights_primitive_desc())
    assert each_pd(pd, dnn.query.input_pd) == [dy, w]
    assert each_pd(pd, dnn.query.output_pd) == [dx] == [pd.diff_src_primitive_desc()]
    assert each_pd(biased, "weights_pd") == [w, biased.bias_primitive_desc()]
    assert pd.get_engine() == dx.get_engine() == CPU
    for what in ("src_pd", "dst_pd", "diff_weights_pd", "workspace_pd"):
        assert each_pd(pd, what) == []
    with pytest.raises(dnn.error, match="has no bias") as caught:
        LAYER.forward().bias_primitive_desc()
    assert caught.value.status == dnn.status.not_required
    with pytest.raises(dnn.error, match="what must be") as caught:
        pd.query_mpd("impl_info_str")
    assert caught.value.status == dnn.status.invalid_arguments


def test_next_impl_walks_the_plans_and_each_runs(rng):
    dy, w = (rng.standard_normal(dims, np.float32) for dims in (LAYER.dst, LAYER.weights))
    wanted = tw.conv_backward_data(dy, w, LAYER.src, padding=1, algorithm="reference")
    specs = tw.TensorSpec(LAYER.dst, order="any"), tw.TensorSpec(LAYER.weights)
    plans = tw.plans(tw.ConvBackwardData(*specs, LAYER.src, padding=1))
    pd, names = replace(LAYER, algorithm="convolution_auto").backward(backward_data), []

    while not names or pd.next_impl():
        names.append(pd.impl_info_str())
        assert_allclose(run(backward_data, pd, dy, w)[0], wanted, atol=1e-3, err_msg=names[-1])

    assert [name.partition(":")[0] for name in names] == [plan.name for plan in plans]
    assert len(set(names)) == len(names) > 2
    assert not pd.next_impl() and pd.impl_info_str() == "reference"


def test_the_algorithm_limits_the_plans():
    def algorithms(problem):
        pd = problem.backward(backward_data)
        found = [pd.impl_info_str()]
        while pd.next_impl():
            found.append(pd.impl_info_str())
        return found

    winograd = replace(LAYER, algorithm="convolution_winograd")
    assert all("winograd" in name for name in algorithms(winograd))
    assert algorithms(LAYER)[-1] == "reference" and "winograd" not in str(algorithms(LAYER))
    with pytest.raises(NotImplementedError, match="winograd") as caught:
        algorithms(replace(winograd, weights=(16, 8, 1, 1), dst=(2, 16, 8, 8)))
    assert caught.value.status == dnn.status.unimplemented


def test_equality():
    pd, same = LAYER.backward(backward_data), LAYER.backward(backward_data, hint=LAYER.forward())
    steered = LAYER.backward(backward_data, hint=replace(LAYER, formats=("nchw",) * 3).forward())

    assert pd == same and hash(pd) == hash(same) and pd != steered
    assert LAYER.forward() not in (pd, LAYER.forward(attr=attributes(scales=[2])))
    twin = copy.copy(same)
    assert same.next_impl() and same != pd == twin


def test_a_closed_descriptor_refuses_every_use_but_its_primitives_run():
    with LAYER.forward() as hint, LAYER.backward(backward_data, hint=hint) as pd:
        inputs = [holding(each, 1) for each in each_pd(pd, "input_pd")]
        dx = memory(pd.diff_src_primitive_desc())
        primitive = backward_data(pd, *inputs, dx)
    pd.close()

    methods = "get_engine get_primitive_attr impl_info_str next_impl __enter__ __reduce__"
    uses = [getattr(pd, name) for name in methods.split()] + [
        pd.diff_src_primitive_desc,
        lambda: pd.query_mpd("input_pd"),
        lambda: backward_data(pd, *inputs, dx),
        lambda: LAYER.backward(backward_data, hint=hint),
        lambda: tw.dumps(pd),
    ]
    for use in uses:
        with pytest.raises(dnn.error, match="was closed"):
            use()
    dnn.stream().submit([primitive]).wait()
    assert dx.get_data_handle().max() == 16 * 9


def test_attributes_are_copied_in_and_out():
    attr = attributes(2, range(16), [(0.5,), (2, "eltwise_elu", 3, 4)], "round_down")
    pd, before = LAYER.forward(attr=attr), copy.copy(attr)

    attr.set_output_scales(0, [3])
    pd.get_primitive_attr().set_post_ops(dnn.post_ops())
    pd.get_primitive_attr().get_post_ops().append_sum()

    kept = pd.get_primitive_attr()
    assert kept == before != attr
    assert kept.get_output_scales() == (2, list(range(16)))
    assert kept.get_int_output_round_mode() is dnn.round_down
    ops = kept.get_post_ops()
    assert (ops.len(), ops.kind(0), ops.get_params_sum(0)) == (2, dnn.primitive.kind.sum, 0.5)
    assert ops.get_params_eltwise(1) == (2, dnn.eltwise_elu, 3, 4)


@pytest.mark.parametrize(
    ("make", "status", "message"),
    [
        (lambda: attributes(entries=[(1,)] * 5), "out_of_memory", "at most 4"),
        (lambda: attributes(entries=[(1, "pooling_max", 0, 0)]), "invalid_arguments", "eltwise_"),
        (lambda: attributes(scales=[np.nan]), "invalid_arguments", "finite"),
        (lambda: attributes(scales=[1e39]), "invalid_arguments", "finite"),
        (lambda: attributes(scales=[1, 2]), "invalid_arguments", "use mask 2"),
        (lambda: dnn.post_ops().get_params_sum(0), "invalid_arguments", "0 entries"),
        (lambda: LAYER.forward(attr=attributes(2, [1, 2])), "invalid_arguments", "needs 16"),
        (lambda: LAYER.forward(attr=attributes(16, [2])), "invalid_arguments", "too few axes"),
        (lambda: LAYER.backward(backward_data, attr=attributes(0, [2])), "unimplemented", "scales"),
        (
            lambda: LAYER.backward(backward_weights, attr=attributes(entries=[(1,)])),
            "unimplemented",
            "cannot apply sum post-ops",
        ),
        (lambda: LAYER.forward(("u8", "u8", "u8")), "unimplemented", "must be s8 beside src of u8"),
        (lambda: LAYER.forward(("f32", "f32", "u8")), "unimplemented", "dst has type u8"),
        (lambda: LAYER.forward(("s16", "s16", "s32")), "unimplemented", "src has type s16"),
        (lambda: LAYER.backward(backward_weights, ("u8", "f32", "s8")), "unimplemented", "src"),
        (lambda: POOLING.backward(POOLING.forward("u8"), "u8"), "unimplemented", "gradient"),
        (
            lambda: Convolution((1, 9000, 3, 3), (1, 9000, 3, 3), (1, 1, 3, 3)).forward(
                ("u8", "s8", "s32")
            ),
            "unimplemented",
            "overflow int32",
        ),
    ],
)
def test_what_cannot_be_applied_is_refused_and_never_ignored(make, status, message):
    with pytest.raises(dnn.error, match=message) as caught:
        make()

    assert pickle.loads(pickle.dumps(caught.value)).status == dnn.status[status]


def saveable():
    """One of each kind. The file holds them in this order."""
    attr = attributes(2, np.linspace(1, 2, 16), [(0.5,), (2, "eltwise_elu", 3, 4)], "round_down")
    hint = replace(LAYER, formats=("nchw", "OIhw8i8o", "any")).forward(bias="f32", attr=attr)
    data, plain = md((2, 3), "f32", "nc"), hint.src_primitive_desc()
    pds = [hint, LAYER.backward(backward_data, hint=hint), LAYER.backward(backward_weights)]
    pds += [POOLING.forward(), POOLING.backward(POOLING.forward())]
    pds.append(dnn.reorder.primitive_desc(plain, LAYER.forward().src_primitive_desc()))
    for kind, desc_arguments, adjoint, adjoint_arguments in [
        (
            dnn.eltwise_forward,
            ("eltwise_elu", data, 2),
            dnn.eltwise_backward,
            ("eltwise_elu", data),
        ),
        (
            dnn.batch_normalization_forward,
            (data, 0.5, 6),
            dnn.batch_normalization_backward,
            ("backward", data),
        ),
    ]:
        pds.append(kind.primitive_desc(kind.desc("forward", *desc_arguments), CPU))
        desc = adjoint.desc(*adjoint_arguments, *desc_arguments[desc_arguments.index(data) :])
        pds.append(adjoint.primitive_desc(desc, CPU, pds[-1]))
    desc = backward_data.desc("convolution_auto", *TENSORS, ONES, ONES)
    return [data, plain, attr.get_post_ops(), attr, desc, *pds, *further_saveable(plain)]


def further_saveable(plain):
    src, weights, dst = md((2, 3)), md((4, 3)), md((2, 4))
    window = (1, 1), (0, 0)
    spread = "deconvolution_direct", TENSORS[0], md((16, 8, 1, 1)), TENSORS[2], *window
    maps, numbers = ("lrn_within_channel", TENSORS[0]), (3, 0.5, 0.75, 2)
    for layer, problem, gradients in [
        ("inner_product", (src, weights, dst), {"_data": None, "_weights": None}),
        ("deconvolution", spread, {"_data": None, "_weights": None}),
        ("lrn", (*maps, *numbers), {"": (*maps, TENSORS[0], *numbers)}),
        ("softmax", (src, 1), {"": (src, src, 1)}),
    ]:
        yield (hint := forward_pd(getattr(dnn, f"{layer}_forward"), *problem))
        for suffix, own in gradients.items():
            yield backward_pd(getattr(dnn, f"{layer}_backward{suffix}"), hint, *(own or problem))
    part = dnn.view.primitive_desc(plain, (1, 8, 6, 6), (1, 0, 0, 0)).dst_primitive_desc()
    yield from (dnn.concat.primitive_desc(0, [plain, part]), dnn.sum.primitive_desc([2], [plain]))
    yield dnn.view.primitive_desc(part, (1, 2, 6, 6), (0, 5, 0, 0))


def test_descriptors_are_saved_and_pickled():
    for value, line in zip(saveable(), SAVED.read_text().splitlines(), strict=True):
        assert tw.loads(tw.dumps(value)) == value == pickle.loads(pickle.dumps(value))
        assert tw.loads(line) == value


def test_pickling_keeps_the_plan_and_saving_does_not():
    pd, first = LAYER.backward(backward_data), LAYER.backward(backward_data)
    assert pd.next_impl()

    assert pickle.loads(pickle.dumps(pd)) == pd and tw.loads(tw.dumps(pd)) == first


def damaged(node):
    """Each way to replace one part of a saved value by something that it cannot be."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        kept = node[key]
        for node[key] in ("?", [["?"]]):
            yield
        node[key] = kept
        if isinstance(kept, dict | list) and key != "scales":
            yield from damaged(kept)


def test_damage_anywhere_is_a_format_error():
    for line in SAVED.read_text().splitlines():
        document = json.loads(line)
        for _ in damaged(document):
            with pytest.raises(tw.FormatError):
                tw.loads(json.dumps(document))
