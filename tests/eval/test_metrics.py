"""The metrics and their statistics, against lmms-eval, scipy and simulation."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hive_mega.eval.metrics import anls, choice, relaxed
from hive_mega.eval.statistics import Mark, chance_of_difference, estimate_mean, estimate_share

OPTIONS = "Which animal?\nA. dog\nB. cat\nC. A bird\nD. fish"
WAYS = [
    "{}",
    "{}.",
    "({})",
    "{}) that one",
    "{}: so",
    "The answer is {}.",
    "Not (D). I pick ({}) here",
    "**{}**",
]
NUMBERS = [
    "42",
    "41.9",
    "39.9",
    "39.8",
    "44.1",
    "44.2",
    "-42",
    "42%",
    "0.42",
    "4e1",
    "yes",
    "Yes",
    "0",
    "42.",
]


@pytest.mark.parametrize(
    ("answer", "expected", "question", "score"),
    [
        ("B.", "B) cat", "", 1),
        ("b", "B) cat", "", 1),
        ("C.", "B) cat", "", 0),
        ("Cat.", "B", OPTIONS, 1),
        ("(B)", "cat", OPTIONS, 1),
        ("A bird", "A", OPTIONS, 0),
        ("A bird", "C", OPTIONS, 1),
        ("cat", "B", "Which? (A) dog (B) cat (C) fish", 1),
        ("Because", "B", OPTIONS, 0),
        ("B", "B", "Which curve?\nA. B\nB. A", 1),
        ("", "B", OPTIONS, 0),
        ("Paris", "paris.", "", 1),
        *((a, b, "", 0) for a, b in (("A dog", "A cat"), ("25°C", "30°C"), ("Hepatitis B", "Vitamin B"))),
        *(
            (answer, "B", OPTIONS, 1)
            for answer in ("A cat.", "B, cat", "B.cat", "Option B is correct", "It is a cat.")
        ),
        *(
            (answer, "B", OPTIONS, 1)
            for answer in ("The answer is b", "It is B, not A.", "<answer>B</answer>")
        ),
        ("**Answer**: B because it purrs", "B", OPTIONS, 1),
        ("A cat or a dog", "B", OPTIONS, 0),
        ("cat", "B", "Which? A. dog, B. cat, C. cow", 1),
        ("John F. Kennedy", "A", "Who?\nA. John F. Kennedy\nB. Nixon", 1),
    ],
)
def test_an_option_counts_by_its_letter_or_its_text(answer, expected, question, score):
    assert choice(answer, expected, question) == score


@pytest.mark.parametrize(
    ("answer", "expected", "score"),
    [
        *(("41.9", "42", 1), ("39.8", "42", 0), ("42%", "0.42", 1), ("41.9.", "42", 1), ("0.0", "0", 1)),
        *(("0.01", "0", 0), ("1,000", "1001", 1), ("1,5", "15", 0), ("nan", "NaN", 1), ("inf", "1", 0)),
    ],
)
def test_a_number_may_be_off_by_a_twentieth(answer, expected, score):
    assert relaxed(answer, expected) == score


def test_anls_gives_part_of_a_mark_down_to_a_half():
    assert [anls(each, "Coca Cola") for each in ("coca  cola", "Coca-Cola", "Pepsi")] == [1, 1 - 1 / 9, 0]


def test_choices_and_numbers_are_marked_as_lmms_eval_marks_them():
    extract = pytest.importorskip("lmms_eval.tasks._task_utils.mcq_extract").extract_mcq_answer
    theirs = pytest.importorskip("lmms_eval.tasks.chartqa.utils").relaxed_correctness
    for way, said, right in product(WAYS, "ABC", "ABC"):
        assert choice(way.format(said), right, OPTIONS) == (extract(way.format(said), [*"ABCD"]) == right)
    for answer, expected in product(NUMBERS, NUMBERS):
        assert relaxed(answer, expected) == theirs(answer, expected), (answer, expected)


def test_anls_is_lmms_evals():
    theirs = pytest.importorskip("lmms_eval.api.metrics").anls
    texts = st.lists(st.text("abAé1", min_size=1, max_size=4), min_size=1, max_size=2).map(" ".join)

    @settings(deadline=None, derandomize=True)
    @given(texts, st.lists(texts, min_size=1, max_size=3))
    def check(answer, accepted):
        assert max(anls(answer, each) for each in accepted) == pytest.approx(
            theirs(accepted, [answer])["anls"]
        )

    check()


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 10), (10, 10), (1, 1), (431, 500)])
def test_independent_questions_get_wilsons_interval(right, count):
    marks = [Mark(index < right, index) for index in range(count)]
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert estimate_share(marks).interval == pytest.approx(expected, abs=1e-9)
    assert estimate_share(marks * 5).interval == pytest.approx(expected, abs=1e-9), "repeats tell nothing new"


def coverage(images, questions_each):
    """How often a share's interval, and a mean's, hold the truth, if images are very easy or very hard."""
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        ease = enumerate(random.beta(0.6, 0.4, images))
        marks = [Mark(random.random() < each, unit) for unit, each in ease for _ in range(questions_each)]
        covered.append([low < 0.6 < high for _, (low, high) in (estimate_share(marks), estimate_mean(marks))])
    return np.mean(covered, axis=0)


def test_the_intervals_cover_the_truth_when_questions_share_their_images():
    assert coverage(40, 5) == pytest.approx(0.95, abs=0.035)
    assert coverage(4, 20) == pytest.approx([0.9, 0.84], abs=0.03), "as the manual says of so few units"


def test_paired_differences_get_mcnemars_test_and_students_interval():
    differences = [1] * 9 + [-1] * 2 + [0] * 30
    marks = [Mark(each, unit) for unit, each in enumerate(differences)]
    assert chance_of_difference(marks) == pytest.approx(stats.binomtest(9, 11).pvalue)
    assert estimate_mean(marks).interval == pytest.approx(
        stats.ttest_1samp(differences, 0).confidence_interval()
    )
