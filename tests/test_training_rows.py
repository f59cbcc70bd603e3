import random
from collections import Counter
from dataclasses import replace

import pytest
import tiny
from lessons import WIDE, example, mixed, trained

from openjev.training import choose_replay, split_examples, teach
from openjev.training.augmentation import Asked, Augmentation, Confusions, inclusion_chances

YES = [{"type": "noul", "instructions": "Is it?"}]
NAMES = WIDE["options"]


def visits(augmentation, target, count=4000, question=WIDE):
    (asked,) = Asked.all_of(example("text", [question], [target]), 0)
    return [augmentation(asked, random.Random(seed)) for seed in range(count)]


def one_hot(index):
    return [float(place == index) for place in range(9)]


def test_a_shuffle_carries_the_target_and_leaves_scores_alone():
    target = [share / 45 for share in range(1, 10)]
    shuffled = visits(Augmentation(shuffle=True), target, 20)
    assert len({tuple(item.question.keys) for item in shuffled}) == 20
    for item in shuffled:
        assert dict(zip(item.question.keys, item.target, strict=True)) == dict(zip(NAMES, target, strict=True))
    for item in visits(Augmentation(True, 2, 1.0), [0.5, 0.3, 0.2], 20, tiny.QUESTIONS["anger"]):
        assert [option.name for option in item.question.options] == ["calm", "annoyed", "furious"]


def test_sampling_keeps_the_answer_favours_rivals_and_knows_its_chances():
    confusions = Confusions()
    confusions.update([(NAMES[2], name, 0.5 if name == NAMES[7] else 0.01) for name in NAMES if name != NAMES[2]])
    sampled = visits(Augmentation(max_options=4, confusions=confusions), one_hot(2))
    assert all(len(item.target) == 4 and item.question.keys[item.answer] == NAMES[2] for item in sampled)
    counts = Counter(name for item in sampled for name in item.question.keys)
    assert counts[NAMES[7]] == 4000
    for item in sampled[:20]:
        assert [counts[name] / 4000 for name in item.question.keys] == pytest.approx(item.chances, abs=0.03)


def test_inclusion_chances():
    assert inclusion_chances([10, 1, 1, 2], 2) == pytest.approx([1, 0.25, 0.25, 0.5])
    assert inclusion_chances([3, 1], 1) == pytest.approx([0.75, 0.25])


def test_sampled_options_teach_the_probabilities_of_the_whole_list(tmp_path):
    truth = [0.4, 0.25, 0.1, 0.1, 0.05, 0.04, 0.03, 0.02, 0.01]
    model = tiny.model(head=tiny.HEAD | {"set_layers": 0})  # Each option is then scored on its own.
    rows = [example("text", [WIDE] * 4, [truth] * 4)]
    trained(tmp_path, model, rows, max_steps=100, learning_rate=0.01, head_only=True, max_options=3)
    assert tiny.probabilities(model.decide("text", [WIDE])) == pytest.approx(truth, abs=0.02)


def test_none_of_the_above_is_right_in_half_of_the_rows_that_gain_it():
    every = visits(Augmentation(none_share=0.4), one_hot(2))
    gained = [item for item in every if "none of the above" in item.question.keys]
    lost = [item for item in gained if NAMES[2] not in item.question.keys]
    assert (len(gained) / 4000, len(lost) / 4000) == pytest.approx((0.4, 0.2), abs=0.025)
    for item in every:
        right = NAMES[2] if NAMES[2] in item.question.keys else "none of the above"
        assert item.target[item.question.keys.index(right)] == sum(item.target) == 1


def test_a_list_with_an_outside_option_gets_no_second():
    question = {"type": "choice", "options": ["a", "b", "Out_of_scope"]}
    assert all(None not in item.sources for item in visits(Augmentation(none_share=1), [1, 0, 0], 20, question))


def states(part):
    return {row.request.state.lower().strip() for row in part}


@pytest.mark.parametrize("seed", range(3))
def test_equal_states_never_straddle_the_parts(seed):
    texts = [form.format(number) for number in range(100) for form in ("case {}", "Case {} ", "case {}")]
    rows = [example(text, YES, [[0, 1]]) for text in texts + ["common"] * 100]
    parts = split_examples(rows, seed=seed)
    assert sum(map(len, parts)) == 400
    assert sum(len(states(part)) for part in parts) == 101
    assert [len(part) for part in parts[1:]] == [39, 39, 39]
    assert states(parts.test) == states(split_examples(rows, seed=seed).test)
    assert states(parts.test) != states(split_examples(rows, seed=seed + 1).test)
    assert len(split_examples(rows, max_rows=9, seed=seed).train) == 400 - 27


def test_rows_that_differ_only_in_their_pictures_or_have_no_state_can_be_held_out():
    row = example("A photo.", YES, [[0, 1]])
    pictured = [replace(row, request=replace(row.request, images=(bytes([number]),))) for number in range(20)]
    stateless = [example("", [{"type": "noul", "instructions": f"Is {n} odd?"}], [[0, 1]]) for n in range(20)]
    for rows in (pictured, stateless):
        assert [len(part) for part in split_examples(rows * 2)] == [28, 4, 4, 4]


def test_a_column_holds_out_whole_tasks_and_still_shares_no_state():
    texts = {task: ["everywhere"] + [f"{task} {number}" for number in range(9)] for task in range(10)}
    rows = [example(text, YES, [[0, 1]], columns={"task": task}) for task in texts for text in texts[task]]
    parts = split_examples(rows, by="task")
    assert [len({row.columns["task"] for row in part}) for part in parts] == [7, 1, 1, 1]
    assert sum(len(states(part)) for part in parts) == 91
    with pytest.raises(ValueError, match="no column 'domain'"):
        split_examples(rows, by="domain")
    with pytest.raises(ValueError, match="at least 4 different values of 'task'"):
        split_examples(rows[:30], by="task")


def test_replay_is_stratified_and_holds_what_it_must():
    strata = [("a", [0, 1])] * 40 + [("a", [0.4, 0.6])] * 20 + [("b", [0, 1])] * 22
    rows = [example("text", YES, [target], columns={"category": name}) for name, target in strata]

    def counts(chosen):
        return [sum(low <= index < high for index in chosen) for low, high in ((0, 40), (40, 60), (60, 82))]

    assert counts(choose_replay(rows)) == [10, 5, 5]
    assert choose_replay(rows, seed=1) != choose_replay(rows) == choose_replay(rows)
    forced = choose_replay(rows, must_include=range(60, 69))
    assert set(forced) >= set(range(60, 69)) and counts(forced) == [8, 3, 9]
    with pytest.raises(ValueError, match="at most 20"):
        choose_replay(rows, must_include=range(21))


def test_a_teachers_answers_become_the_targets():
    teacher = tiny.model(calibration={"temperatures": {"default": 2.0}})
    questions = [tiny.QUESTIONS["team"], WIDE]
    rows = [example(row.request.state, questions, [[1, 0, 0], one_hot(0)]) for row in mixed(3)]
    for row in teach(rows, teacher):
        expected = tiny.probabilities(teacher.decide(row.request.state, questions))
        assert [*row.targets[0], *row.targets[1]] == pytest.approx(expected, abs=1e-5)
