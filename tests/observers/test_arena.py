from itertools import combinations
from xml.etree import ElementTree

import pytest

import onert_train as ot
from onert_train.observers.arena import Arena, Kind
from onert_train.observers.arena_svg import draw_svg

SVG = "{http://www.w3.org/2000/svg}"
LAYERS, ACTIVATION_BYTES = 12, 16 * 16 * 8 * 4
HOSTILE = '</title><script>alert("&")</script>\x00\x1b'


def planned(filters=8, size=16, **settings):
    net, arena = ot.Builder(seed=0), Arena()
    x = net.input([1, size, size, 8])
    for at in range(LAYERS):
        x = net.conv2d(x, filters, 1, activation="relu", name=f"conv{at}" if at else HOSTILE)
    settings = {"batch_size": 2, "threads": 1, **settings}
    trainer = ot.Trainer(
        net.finish(x), loss="mse", optimizer=ot.optimizers.Adam(), observers=[arena], **settings
    )
    return trainer.plan, arena.layout


def tightest(**settings):
    with pytest.raises(ot.BudgetError) as refusal:
        planned(memory_budget=1, **settings)
    return planned(memory_budget=refusal.value.smallest_bytes, **settings)


def of_kind(layout, kind):
    return [block for block in layout.blocks if block.kind is kind]


@pytest.mark.parametrize("make", [planned, tightest])
@pytest.mark.parametrize("settings", [{}, {"batch_size": 1}, {"threads": 2}, {"trainable": "last:3"}])
def test_the_blocks_fill_the_planned_arena_and_none_hides_another(make, settings):
    plan, layout = make(**settings)
    in_arena = ("packed weights", "gradients", "activations and scratch")
    assert layout.shared_bytes + layout.replicas * layout.replica_bytes == sum(
        map(plan.bytes_by_kind.get, in_arena)
    )
    assert 0 <= layout.nbytes - max(block.address + block.nbytes for block in layout.blocks) < 64
    for a, b in combinations(layout.blocks, 2):
        is_apart = a.address + a.nbytes <= b.address or b.address + b.nbytes <= a.address
        is_in_place = (a.address, a.nbytes) == (b.address, b.nbytes)
        assert is_apart or is_in_place or a.stop <= b.start or b.stop <= a.start, (a, b)


def test_activations_wait_for_the_backward_pass_and_weight_gradients_for_the_update():
    _, layout = planned()
    starts = {section.name: section.start for section in layout.sections}
    assert list(starts)[-3:] == ["forward", "backward", "update"]
    waiting = [x for x in of_kind(layout, Kind.ACTIVATION) if x.start < starts["backward"] < x.stop]
    assert len([block for block in waiting if block.nbytes >= ACTIVATION_BYTES]) >= LAYERS - 1
    assert min(block.start for block in of_kind(layout, Kind.GRADIENT)) >= starts["backward"]
    sums = of_kind(layout, Kind.WEIGHT_GRADIENT)
    assert sum(block.nbytes for block in sums) >= LAYERS * (8 * 8 + 8) * 4
    assert min(block.stop for block in sums) > starts["update"]
    assert not of_kind(layout, Kind.RECOMPUTED)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_what_the_planner_repeats_is_drawn_as_recomputed_in_the_backward_pass(batch_size):
    (_, free), (_, tight) = planned(batch_size=1), tightest(batch_size=batch_size)
    (backward,) = (section for section in tight.sections if section.name == "backward")
    repeats = of_kind(tight, Kind.RECOMPUTED)
    assert repeats and all(backward.start <= block.start < block.stop <= backward.stop for block in repeats)
    counts = [
        sum(x.nbytes >= ACTIVATION_BYTES for x in of_kind(each, Kind.ACTIVATION)) for each in (free, tight)
    ]
    assert counts[0] == counts[1]


def test_the_picture_has_a_block_for_each_tensor_and_names_stay_text():
    _, layout = planned()
    root = ElementTree.fromstring(draw_svg(layout, HOSTILE))
    tips = [title.text for title in root.iterfind(f"{SVG}g/{SVG}rect/{SVG}title")]
    assert len(tips) == len(layout.blocks)
    assert any('<script>alert("&")</script>\\x00' in tip for tip in tips)
    assert any("conv5: activation" in tip for tip in tips)
    assert not list(root.iter(f"{SVG}script"))


def test_narrowed_activations_are_still_activations():
    _, layout = planned(batch_size=1, saved_activations="bfloat16")
    (backward,) = (section.start for section in layout.sections if section.name == "backward")
    waiting = [x for x in of_kind(layout, Kind.ACTIVATION) if x.start < backward < x.stop]
    assert sum(block.nbytes == ACTIVATION_BYTES // 2 for block in waiting) >= LAYERS - 2


def test_early_updates_leave_the_gradients_of_activations_what_they_are():
    plan, layout = tightest(batch_size=1, filters=128, size=2)
    assert any("as soon as" in choice for choice in plan.choices)
    images = [block for block in layout.blocks if "[1, 2, 2, 128]" in block.description]
    assert Kind.GRADIENT in (kinds := {block.kind for block in images})
    assert Kind.WEIGHT_GRADIENT not in kinds
