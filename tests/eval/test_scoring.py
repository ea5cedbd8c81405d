"""`eval`'s metrics, groups and page, and `compare`, as their users meet them."""

import base64
import csv
import io
import json
import re

import pytest
import torch
from PIL import Image

from hive_mega import Generator, HiveModel, UserError, run_evaluation
from hive_mega.eval.questions import read_questions
from tests.support.talker import COLOURS, QUESTION

pytestmark = pytest.mark.usefixtures("one_thread")

MARKUP = "<script>alert(1)</script>"
ROWS = [
    {"image": "red.png", "answers": ["crimson", "Red."], "Kind": "warm"},
    {"image": "green.png", "answers": ["greem"], "Kind": "cool"},
    {"image": "blue.png", "answers": [MARKUP], "Kind": "cool"},
    {"image": "blue.png", "answers": ["blue"], "Kind": ""},
]


@pytest.fixture(scope="module")
def scored(talker, run_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    (folder / "rows.json").write_text(json.dumps([{"question": QUESTION} | row for row in ROWS]))
    run_command(
        *(
            "eval",
            talker.model,
            "--input",
            folder / "rows.json",
            "--images",
            talker.quiz.parent,
            "--depths",
            4,
        ),
        *("--metrics", "exact_match", "anls", "loss", "--by", "kind"),
        *("--json", folder / "report.json", "--page", folder / "page.html"),
    )
    return folder


def test_each_metric_takes_the_best_accepted_answer_in_all_and_by_a_field(scored):
    exact, anls, _ = json.loads((scored / "report.json").read_text())["results"]
    assert (exact["accuracy"], anls["accuracy"]) == (0.5, pytest.approx((0.75 + 0.8 + 0 + 1) / 4))
    groups = {value: (each["accuracy"], each["questions"]) for value, each in exact["by"]["kind"].items()}
    assert groups == {"warm": (1, 1), "cool": (0, 2), "(none)": (1, 1)}
    assert exact["interval"][0] < 0.5 < exact["interval"][1]


def test_the_loss_is_the_plain_models_on_the_first_answers(scored, talker):
    generator, plain = Generator.from_pretrained(talker.model), HiveModel.from_pretrained(talker.model)
    losses = []
    for row in ROWS:
        sample = generator.encode(QUESTION, [talker.quiz.with_name(row["image"])], row["answers"][0])
        ids, scored_at = torch.from_numpy(sample.input_ids), sample.supervised.nonzero()[0]
        state = generator.engine.initial_states(0)[None, : len(ids)]
        logits = plain(ids[None], 4, state, torch.from_numpy(sample.tiles)).logits[0]
        losses.append(
            torch.nn.functional.cross_entropy(logits[scored_at - 1], ids[scored_at], reduction="none")
        )
    loss = json.loads((scored / "report.json").read_text())["results"][2]["loss"]
    assert loss == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_the_page_shows_the_worst_first_beside_their_images_and_markup_as_text(scored):
    page = (scored / "page.html").read_text()
    assert MARKUP not in page and "&lt;script&gt;" in page
    pictures = (Image.open(io.BytesIO(base64.b64decode(each))) for each in re.findall('base64,(.*?)"', page))
    shown = [COLOURS[max(range(3), key=each.getpixel((0, 0)).__getitem__)] for each in pictures]
    assert shown == ["blue", "green", "red", "blue"]


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": ["red", "pink"]},
        {"answer": "red", "answers": ["pink", "red"]},
        {"answers": [{"answer": "red", "answer_id": 1}, {"answer": "pink", "answer_id": 2}]},
        {"answers": {"text": ["red", "pink"], "answer_start": [0, 5]}},
    ],
)
def test_several_answers_as_data_sets_list_them(tmp_path, fields):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Which?"} | fields))
    [question], _ = read_questions([tmp_path / "rows.jsonl"])
    assert question.accepted == ("red", "pink")


def test_a_question_under_text_is_not_taken_for_a_caption(talker, tmp_path):
    (tmp_path / "pope.jsonl").write_text(
        json.dumps({"image": "red.png", "text": "Is it red?", "label": "no"})
    )
    options = {"input": tmp_path / "pope.jsonl", "images": talker.quiz.parent, "depths": 1}
    with pytest.raises(UserError, match="--columns question=text answer=label"):
        run_evaluation(talker.model, **options)
    [result] = run_evaluation(talker.model, columns=["question=text", "answer=label"], **options)
    assert [result["answers"][0][key] for key in ("question", "expected")] == ["Is it red?", "no"]


def test_in_a_table_only_the_plural_field_holds_a_list(tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows(
            [["question", "answer", "answers"], ["a", "[1, 2]", ""], ["b", "", "['c', 'd']"]]
        )
    assert [each.accepted for each in read_questions([tmp_path / "rows.csv"])[0]] == [("[1, 2]",), ("c", "d")]


def test_compare_pairs_models_and_depths_by_question(world, talker, run_command, tmp_path, capsys):
    run_evaluation(world.init, input=talker.quiz, depths=4, limit=7, json=tmp_path / "random.json")
    run_evaluation(talker.model, input=talker.quiz, depths=[2, 4], json=tmp_path / "taught.json")

    def compared(*names):
        capsys.readouterr()
        run_command("compare", *(tmp_path / f"{name}.json" for name in names), "--json")
        [comparison] = json.loads(capsys.readouterr().out)["comparisons"]
        return [comparison[key] for key in ("depths", "difference", "better", "worse", "unpaired", "p_value")]

    # Three images, so three units: all improve with a chance of 1 in 8, and so do all worsen.
    assert compared("random", "taught") == [["4", "4"], 6 / 7, 6, 0, 1, 0.25]
    assert compared("taught") == [["2", "4"], 0, 0, 0, 0, 1]
    run_command("compare", tmp_path / "random.json", tmp_path / "taught.json")
    assert "+85.71%" in capsys.readouterr().out
    for files, complaint in (
        ([tmp_path / "random.json"], "nothing to compare"),
        ([talker.quiz], "no score for"),
    ):
        with pytest.raises(SystemExit, match=complaint):
            run_command("compare", *files)


def test_what_cannot_be_scored_or_would_be_overwritten_is_refused(talker, run_command):
    for options, complaint in (
        (["--by", "kind"], "no question's row has"),
        (["--metrics", "bleu"], "metrics=bleu"),
        (["--page", talker.quiz], "not an earlier report"),
    ):
        with pytest.raises(SystemExit, match=complaint):
            run_command("eval", talker.model, "--input", talker.quiz, *options)
