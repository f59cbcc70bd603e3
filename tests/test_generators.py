"""The generated rows are checked from their text alone, by readers that share no logic with the generators."""

import copy
import csv
import json
import math
import operator
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from datetime import datetime
from itertools import product, takewhile
from pathlib import Path

import pytest

from openjev.questions_openjev import parse_request, render
from scripts.shipped_model.forms import statement, vary, with_idle_option
from scripts.shipped_model.generate import main
from scripts.shipped_model.generators import HELD_OUT, SPLITS, TRAINED, contrast_pair, generate
from scripts.shipped_model.generators.asking import Draw
from scripts.shipped_model.generators.facts import stray_words
from scripts.shipped_model.generators.long_states import several_needles
from scripts.shipped_model.generators.vocabulary import DOMAINS
from scripts.shipped_model.probes import probes

TEMPLATES = {template.__name__: template for template in (*TRAINED, *HELD_OUT)}
BY_NOUN = {domain.noun: domain for domain in DOMAINS}


@pytest.fixture(scope="module")
def pairs():
    return {
        name: [contrast_pair(template, DOMAINS[i % len(DOMAINS)], f"{name}-{i}") for i in range(480)]
        for name, template in TEMPLATES.items()
    }


def rows_of(pairs, name):
    return [row for pair in pairs[name] for row in pair]


def asked(row):
    """Each parsed question with the index of its answer."""
    for question in parse_request(row).questions:
        answer = row["answers"][question.id]
        yield question, question.keys.index(answer) if question.type == "choice" else int(answer)


def shared(left, right):
    return len(list(takewhile(bool, map(operator.eq, left, right))))


def words(text):
    return re.findall(r"[a-z0-9]+", text.lower())


@pytest.mark.parametrize("name", TEMPLATES)
def test_rows_are_valid_and_tidy(pairs, name):
    for row in rows_of(pairs, name):
        for question, index in asked(row):
            assert 0 <= index < len(question.options) > 1
            assert not re.search(r"[{}|]|  |\.\.|\bnot (not|no)\b|\ba [aeio]", question.instructions)
            if target := row.get("targets", {}).get(question.id):
                assert sum(target) == pytest.approx(1) and len(target) == len(question.options)
                assert target[index] > sorted(target)[-2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_pair_differs_in_one_place_and_flips_the_first_answer(pairs, name):
    for pair in pairs[name]:
        assert pair[0]["answers"]["q0"] != pair[1]["answers"]["q0"]
        left, right = (words(json.dumps([row["state"], row["questions"]])) for row in pair)
        start = shared(left, right)
        end = shared(left[start:][::-1], right[start:][::-1])
        assert left != right
        assert max(len(left), len(right)) - start - end <= 16, pair  # No fact or sentence is longer.
        assert pair[0]["state"] == pair[1]["state"] or pair[0]["questions"] == pair[1]["questions"]


def question_cues(row, question, index):
    texts = [f"{render(option.name)} {render(option.description)}".lower() for option in question.options]
    rank = sorted(map(len, texts)).index(len(texts[index]))
    place = [("text", texts[index]), ("place", index, len(texts)), ("length", rank, len(texts))]
    return place + [(word, texts[index]) for word in set(words(question.instructions))]


def state_cues(row, question, index):
    return [(word, question.type, index) for word in set(words(render(row["state"])))]


@pytest.mark.parametrize("cues", [question_cues, state_cues])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_blind_lookup_stays_near_chance(pairs, name, cues):
    """One side of each pair, since both would hold a state-blind lookup to chance whatever the text gave away."""
    sides = Draw(name)
    cases = [(row, *case) for row in map(sides.pick, pairs[name]) for case in asked(row)]
    surplus, seen = Counter(), Counter()
    for row, question, answer in cases[: len(cases) // 2]:
        for index in range(len(question.options)):
            for cue in cues(row, question, index):
                surplus[cue] += (index == answer) - 1 / len(question.options)
                seen[cue] += 1
    gains = []
    for row, question, answer in cases[len(cases) // 2 :]:
        options = range(len(question.options))
        scores = [sum(surplus[cue] / (seen[cue] + 5) for cue in cues(row, question, index)) for index in options]
        gains.append((scores.index(max(scores)) == answer) - 1 / len(options))
    assert sum(gains) / len(gains) < 0.08


def test_answers_are_balanced():
    places = defaultdict(Counter)
    for row in generate("train", 6000):
        for question, index in asked(row):
            places[question.type, len(question.options)][index] += 1
    for (_, width), counts in places.items():
        if (total := counts.total()) > 200:
            assert all(abs(counts[index] / total - 1 / width) < 2 / math.sqrt(total) for index in range(width))


def test_held_out_templates_and_domains_stay_out_of_training():
    train, templates, domains = (list(generate(split, 3000)) for split in SPLITS)
    assert {row["template"] for row in train} == {template.__name__ for template in TRAINED}
    assert not {row["template"] for row in train} & {row["template"] for row in templates}
    unseen = {row["domain"] for row in (*domains, *probes(lengths=[50]))}
    assert len(unseen) == 4 and not unseen & {row["domain"] for row in train}
    text = json.dumps([[row["state"], row["questions"]] for row in train])
    assert not unseen & set(words(text))
    assert not [line for noun in unseen for topic in BY_NOUN[noun].topics for line in topic.messages if line in text]
    for rows in (train, templates, domains):
        assert len({row["id"] for row in rows}) == len(rows)
    assert set(Counter(row["pair"] for row in templates + domains).values()) == {2}


def test_the_command_is_deterministic_and_needs_no_torch(tmp_path):
    options = ["--rows", "300", "--held-out-pairs", "20", "--lengths", "50"]
    code = "import sys, scripts.shipped_model.generate as g; g.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "--output", tmp_path / "a", *options]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], env=os.environ | {"PYTHONHASHSEED": "7"})
    main(["--output", str(tmp_path / "b"), *options])
    main(["--output", str(tmp_path / "c"), "--seed", "1", *options])
    for name in (*SPLITS, "probes"):
        first, again, reseeded = ((tmp_path / folder / f"{name}.jsonl").read_bytes() for folder in "abc")
        assert first == again != reseeded
    assert len((tmp_path / "a" / "train.jsonl").read_bytes().splitlines()) == 300


# Independent readers

COMPARE = {"no more than": operator.le, "more than": operator.gt, "over": operator.gt, "at least": operator.ge}
COMPARE |= {"less than": operator.lt, "under": operator.lt, "at most": operator.le}
LEAD_IN = r"(?:By this rule,|Under this policy,|It follows that"
LEAD_IN += r"|Is it true that|Is it the case that|True or false:|Decide whether) "


def day(text):
    for style in ("%Y-%m-%d", "%d %B %Y", "%B %d, %Y", "%d %b %Y"):
        try:
            return datetime.strptime(text, style)
        except ValueError:
            continue
    raise AssertionError(text)


def stem(predicate):
    """A predicate without its auxiliary or its verb's ending, so that all its forms look alike."""
    if match := re.fullmatch(r"(?:is|was) (?:not )?(.+)", predicate):
        return match[1]
    first, *rest = re.sub(r"^does (not )?", "", predicate).split(" ")
    return " ".join([{"has": "have"}.get(first, first).rstrip("s"), *rest])


def holds(domain, record, predicate):
    """Whether a JSON record fits a predicate; None if it lacks the field."""
    text, negated = stem(predicate), bool(re.match(r"\w+ not ", predicate))

    def judged(label, test):
        value = record.get("_".join(words(label)))
        return None if value is None else test(value) != negated

    for flag in domain.flags:
        if text == stem(flag.predicate):
            return judged(flag.predicate, bool)
    if match := re.fullmatch(rf"{stem(domain.event)} (before|after) (.+)", text):
        return judged(f"date {domain.event}", lambda value: (day(value) < day(match[2])) == (match[1] == "before"))
    if match := re.search(rf"({'|'.join(COMPARE)}) (\$?)([\d,]+)", text):
        shape = text.replace(match[0], match[2] + "{}")
        [number] = [number for number in domain.numbers if stem(number.predicate) == shape]
        return judged(number.label, lambda value: COMPARE[match[1]](value, int(match[3].replace(",", ""))))
    assert any(value in text for value in domain.kind.values), predicate
    return judged(domain.kind.label, lambda value: value in predicate)


def claim_about(subject, instructions):
    """The predicate that the last sentence of the instructions states or asks about."""
    name = re.escape(subject)
    if match := re.search(rf"(?:^|\. )(Is|Was|Does) {name} ([^.]+)\?$", instructions):
        return f"{match[1].lower()} {match[2]}"
    match = re.search(rf"(?:^|[.:] )(?:{LEAD_IN})?{name} ([^.]+)[.?]$", instructions, re.IGNORECASE)
    return match and match[1]


def truth(answer):
    names = {"yes": True, "true": True, "supported": True, "correct": True, "must be true": True}
    names |= {"no": False, "false": False, "contradicted": False, "incorrect": False, "must be false": False}
    return names.get(" ".join(words(str(answer))))


def json_records(pairs, name):
    found = [row for row in rows_of(pairs, name) if isinstance(row["state"], dict)]
    assert len(found) > 100
    for row in found:
        domain, state = BY_NOUN[row["domain"]], row["state"]
        policy = " ".join(value for value in state.values() if isinstance(value, str)) if domain.noun in state else ""
        yield row, domain, state.get(domain.noun, state), policy


def passes(domain, record, test):
    """A list of predicates joined by "and" or "or", in the logic of true, false and unknown."""
    verbs = {field.predicate.split()[0] for field in (*domain.flags, *domain.numbers, domain.kind)}
    parts = re.split(rf"(,| and| or) (?=(?:{'|'.join(verbs)}|is|was|does)\b)", test)
    values, decisive = [holds(domain, record, part) for part in parts[::2]], " or" in parts[1::2]
    return decisive if decisive in values else None if None in values else not decisive


@pytest.mark.parametrize("name", ["stated", "threshold", "unstated"])
def test_facts_follow_from_the_json(pairs, name):
    for row, domain, record, _ in json_records(pairs, name):
        for key in ["q0"] if name == "unstated" else row["questions"]:
            predicate = claim_about(domain.the, row["questions"][key]["instructions"])
            assert holds(domain, record, predicate) == truth(row["answers"][key]), row


GRANTS = (
    r"if, and only if, {it} (.+?)\.",
    r"Every \w+ {that} (.+) is {outcome}\. No other",
    r"If an? \w+ (.+), {it} is {outcome}; otherwise",
    r"exactly when {it} (.+?)\.",
    r"but one {that} (.+) is\.",
    r"Any \w+ {that} (.+) is {outcome}; the rest",
    r"is {outcome} if {it} (.+?)(?:, and others|; otherwise)",
    r"\w+ {that} (.+?) is {outcome}(?:, and others|; otherwise)",
)
BARS = (
    r"However, an? \w+ {that} (.+) is never",
    r"Exception: no \w+ {that} (.+?) is {outcome}",
    r"Even so, if an? \w+ (.+), {it} is not {outcome}",
    r"overrides this: an? \w+ {that} (.+) cannot be",
    r"save for one {that} (.+?)\.",
    r"unless {it} (.+), which rules",
    r"turn down an? \w+ {that} (.+?)\.",
)


@pytest.mark.parametrize("name", ["all_or_any", "exception", "changed_clause", "missing_condition", "disqualifiers"])
def test_rulings_follow_from_the_policy_text(pairs, name):
    for row, domain, record, policy in json_records(pairs, name):
        instructions = row["questions"]["q0"]["instructions"]
        negated, outcome = re.fullmatch("is (not )?(.+)", claim_about(domain.the, instructions)).groups()
        slots = {"it": r"(?:it|that \w+)", "that": "(?:that|who)", "outcome": outcome}
        grant, bar = (
            next((m[1] for frame in frames if (m := re.search(frame.format(**slots), policy or instructions))), None)
            for frames in (GRANTS, BARS)
        )
        assert grant or bar
        granted = passes(domain, record, grant) if grant else True
        if bar and passes(domain, record, bar):
            granted = False
        assert truth(row["answers"]["q0"]) == (None if granted is None else granted != bool(negated)), row


def test_the_first_matching_step_wins(pairs):
    for row, domain, record, policy in json_records(pairs, "first_match"):
        steps = re.findall(rf"If {domain.the} (.+?): (\w+)\.", policy)
        results = [action for test, action in steps if holds(domain, record, test)] + words(policy)[-1:]
        assert row["answers"]["q0"].lower() == results[0].lower()


def test_criteria_decide_coded_options_and_nouls(pairs):
    for name in ("coded_options", "noul_criteria"):
        for row, domain, record, _ in json_records(pairs, name):
            criteria = row["questions"]["q0"]["criteria"]
            tests = {key: claim_about(domain.the, text.rstrip(".") + ".") for key, text in criteria.items()}
            fitting = [key for key, test in tests.items() if test and holds(domain, record, test)]
            keys = criteria if name == "coded_options" else ("true", "false")
            [expected] = fitting or [key for key in keys if not tests.get(key)]
            assert str(row["answers"]["q0"]).lower() == expected.lower()


def test_the_value_lies_in_the_answered_band_only(pairs):
    for row, domain, record, _ in json_records(pairs, "bands"):
        question = row["questions"]["q0"]
        text = " ".join([question["instructions"], *question["criteria"]]).lower().replace(",", "")
        shape = re.sub(r"under (\$?)\d+", r"\1{}", text)
        [number] = [n for n in domain.numbers if n.predicate.lower() in shape or n.label in text[:60].split("?")[0]][:1]
        value, fitting = record["_".join(words(number.label))], []
        for index, level in enumerate(question["criteria"]):
            low, *high = map(int, re.findall(r"\d+", level.replace(",", "")))
            if low <= value <= high[0] if high else (value < low) == ("under" in level):
                fitting.append(index)
        assert fitting == [row["answers"]["q0"]], row


def test_table_answers_follow_from_the_cells(pairs):
    checked = 0
    for row in (row for name in ("cell", "extreme", "matching_rows", "quantifier") for row in rows_of(pairs, name)):
        domain, records = BY_NOUN[row["domain"]], row["state"]
        if isinstance(records, str) and not records.startswith("|"):
            plain = {"yes": True, "no": False}
            records = [
                {key: int(cell) if cell.isdigit() else plain.get(cell, cell) for key, cell in record.items()}
                for record in csv.DictReader(records.splitlines())
            ]
        if not isinstance(records, list):
            continue
        named = {f"{'' if domain.person else domain.noun} {record[domain.noun]}".strip(): record for record in records}
        for key, question in row["questions"].items():
            text, answer = question["instructions"], row["answers"][key]
            if match := re.fullmatch(r"Which \w+ has the (\w+) (.+)\?", text):
                pick = min if match[1] in ("lowest", "smallest") else max
                assert words(answer) == words(pick(named, key=lambda who: named[who]["_".join(words(match[2]))]))
            elif match := re.fullmatch(r"(?:Count each|How many rows show an?) \w+ \w+ (.+)[.?]", text):
                assert answer == sum(holds(domain, record, match[1]) for record in records)
            elif match := re.fullmatch(r"(Every|At least one|No) \w+ listed (.+)\.", text):
                fits = [holds(domain, record, match[2]) for record in records]
                assert answer == {"Every": all(fits), "At least one": any(fits), "No": not any(fits)}[match[1]]
            else:
                [who] = [who for who in named if claim_about(who, text)]
                assert truth(answer) == holds(domain, named[who], claim_about(who, text))
            checked += 1
    assert checked > 3000


def test_chains_agree_with_a_search_of_every_world(pairs):
    def literal(text, sign=True):
        return stem(text), sign != bool(re.match(r"\w+ not ", text))

    found = [row for row in rows_of(pairs, "chain") if isinstance(row["state"], dict)]
    assert len(found) > 100
    for row in found:
        forbidden, facts = [], {}
        for premise in row["state"]["premises"]:
            if match := re.fullmatch(r"There is no \w+ \w+ (.+) and (.+)\.", premise):
                forbidden.append([literal(match[1]), literal(match[2])])
            elif match := re.fullmatch(r"If an? \w+ (.+), then that \w+ (.+)\.", premise):
                forbidden.append([literal(match[1]), literal(match[2], False)])
            elif match := re.fullmatch(r"(?:Every|Any) \w+ \w+ (.+)\.", premise):
                verbs = "|".join(flag.predicate.split()[0] for flag in BY_NOUN[row["domain"]].flags)
                cause, effect = re.split(rf" (?=(?:{verbs}|is|does)\b)", match[1])
                forbidden.append([literal(cause), literal(effect, False)])
            else:
                subject, fact = re.fullmatch(r"(\w+(?: \S*\d+)?) (.+)\.", premise).groups()
                facts[subject if BY_NOUN[row["domain"]].person else subject[0].lower() + subject[1:]] = literal(fact)
        atoms = list({atom for pair in forbidden for atom, _ in pair})
        worlds = [set(zip(atoms, signs, strict=True)) for signs in product((False, True), repeat=len(atoms))]
        worlds = [world for world in worlds if not any(world.issuperset(pair) for pair in forbidden)]
        for key, question in row["questions"].items():
            [who] = [who for who in facts if claim_about(who, question["instructions"])]
            claim = literal(claim_about(who, question["instructions"]))
            verdicts = {claim in world for world in worlds if facts[who] in world}
            assert truth(row["answers"][key]) == (None if len(verdicts) == 2 else verdicts.pop()), row


def test_time_windows_follow_from_the_dates(pairs):
    spans = {"7 days": 7, "two weeks": 14, "30 days": 30, "90 days": 90, "a year": 365}
    for row, _, record, _ in json_records(pairs, "time_window"):
        today, then = map(day, record.values())
        text = row["questions"]["q0"]["instructions"]
        word, span = re.search(r"(more|less) than (.+) ago", text).groups()
        expected = ((today - then).days > spans[span]) == (word == "more")
        assert truth(row["answers"]["q0"]) == (expected != (" not " in text))


def test_soft_targets_are_the_stated_chances(pairs):
    for row, _, record, _ in json_records(pairs, "random_pick"):
        tally = {tuple(words(value)): count for value, count in next(iter(record.values())).items()}
        expected = [tally[tuple(words(name))] / sum(tally.values()) for name in row["questions"]["q0"]["criteria"]]
        assert row["targets"]["q0"] == pytest.approx(expected)
    for row in rows_of(pairs, "stated_chance"):
        for key, question in row["questions"].items():
            predicate = claim_about(f"the {row['domain']}", question["instructions"])
            ending = stem(predicate).split()[-1]
            [line] = [
                line for line in re.split(r"\. ", row["state"]) if re.search(rf"\b{ending}s?( is| at|\.|$)", line)
            ]
            chance = int(re.search(r"(?:0\.)?(\d+)", line)[1]) / 100
            chance = chance if (" not " in line) == (" not " in predicate) else 1 - chance
            assert row["targets"][key] == pytest.approx([1 - chance, chance])


@pytest.mark.parametrize("template", [several_needles, stray_words])
def test_claims_follow_from_the_sentences_about_their_subject(template):
    checked = 0
    for index, domain in enumerate(DOMAINS * 4):
        for row in contrast_pair(template, domain, str(index)):
            lines = set(row["state"].lower().rstrip(".").split(". "))
            for question, _ in asked(row):
                claim = question.instructions.lower().rstrip(".")
                if question.type == "noul" and (claim in lines or claim.replace(" not ", " ") in lines):
                    assert row["answers"][question.id] == (claim in lines)
                    checked += 1
    assert checked > 100


def test_an_idle_option_is_never_the_answer():
    questions = {"sure": {"type": "noul", "instructions": "Spam?"}, "split": {"type": "noul", "instructions": "Rude?"}}
    row = {"source": "sms_spam", "state": "Win!", "questions": questions, "answers": {"sure": True, "split": False}}
    varied = with_idle_option(row | {"targets": {"split": [0.6, 0.4]}}, Draw(0))
    assert varied["answers"] == {"sure": "yes", "split": False}
    assert [len(question.options) for question, _ in asked(varied)] == [3, 2]


def test_probes_bury_each_decisive_sentence_where_they_say():
    rows = list(probes(lengths=[2000, 9000], measure=len))
    for row in rows:
        list(asked(row))
    buried = [row for row in rows if row["template"] == "probe_buried"]
    assert len({row["source"] for row in buried}) == 6
    for row in buried:
        *_, length, position = row["source"].split("_")
        lines = row["state"].split(". ")
        assert int(length) <= sum(map(len, lines)) + len(lines) < int(length) + 700
        subject = re.match(r"\w+ ([A-Z]\w+|\w+ \S+) ", row["questions"]["q0"]["instructions"])[1]
        topic = row["questions"]["q0"]["instructions"].rstrip("?").split()[-1][:4]
        about = [index for index, line in enumerate(lines) if line.lower().startswith(f"{subject.lower()} ")]
        [place] = [index for index in about if lines[index].rstrip(".").split()[-1].startswith(topic)]
        assert abs(place - {"start": 0, "middle": 0.5, "end": 1}[position] * (len(lines) - 1)) <= 3
        assert row["answers"]["q0"] == (" not " not in lines[place])
    for row in (row for row in rows if row["template"] == "probe_urgency"):
        forwards, backwards = (question["criteria"] for question in row["questions"].values())
        assert forwards == backwards[::-1] and forwards[row["answers"]["q0"]] == backwards[row["answers"]["q1"]]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is this message spam?", "This message is spam."),
        ("Does the comment express relief?", "The comment expresses relief."),
        ("Does the clause specify a term?", "The clause specifies a term."),
        ("Does the post have a title?", "The post has a title."),
        ("Does the text establish this? Nobody left.", "Nobody left."),
        ("Is the message in the bottle dry?", None),
        ("Does the speaker ask for food or offer water?", None),
        ("Do all pendulums swing alike?", None),
    ],
)
def test_questions_become_statements_only_when_that_is_safe(question, expected):
    assert statement(question) == (expected or question)


def test_varied_rows_keep_their_labels():
    options = {"good news": "Praise", "bad news": None, "can't tell": "Unclear"}
    row = {
        "source": "cebab",
        "state": "The soup was cold.",
        "questions": {
            "food": {"type": "choice", "instructions": "What of the food?", "criteria": options},
            "stars": {"type": "score", "instructions": "Rate it.", "criteria": ["bad", "okay", "good"]},
            "kind": {"type": "noul", "instructions": "Does the review praise the staff?"},
        },
        "answers": {"food": "bad news", "stars": 0, "kind": False},
        "targets": {"food": [0.1, 0.7, 0.2], "stars": [0.6, 0.3, 0.1], "kind": [0.8, 0.2]},
    }
    original, draw, forms = copy.deepcopy(row), Draw(0), defaultdict(set)
    assert vary(row, draw, rate=0) == row
    for _ in range(400):
        varied = vary(row, draw, rate=0.4)
        assert row["state"] in render(varied["state"])
        forms["state"].add(type(varied["state"]))
        for question, index in asked(varied):
            chosen = words(f"{question.options[index].name} {question.options[index].description}")
            assert {"bad", "no", "false"} & set(chosen)
            assert varied["targets"][question.id][index] == max(row["targets"][question.id])
            forms[question.id].add(json.dumps(varied["questions"][question.id]))
    assert row == original
    assert forms["state"] == {str, dict} and len(forms["stars"]) == 2
    assert any('"good_news": null' in form for form in forms["food"])
    assert any('"instructions": "The review praises the staff."' in form for form in forms["kind"])
