"""The real lmms-eval, on local tasks."""

import json
from importlib.util import find_spec

import pytest

from hive_mega import Generator, cli
from hive_mega.eval.paper import BENCHMARKS
from tests.support.ranks import run_ranks
from tests.support.talker import COLOURS, QUESTION, QUIZ, SCORE

pytestmark = [
    pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs the 'eval' extra"),
    pytest.mark.usefixtures("one_thread"),
]

HELPERS = """
from PIL import Image

def pictures(row):
    return [Image.open(row["image"])]

def rounds(row, previous_output=None, round_idx=None, **others):
    if round_idx is None:
        return row["question"]
    return [Image.new("RGB", (32, 32), "green")], row["question"], round_idx == 2, previous_output, None

def score_rounds(row, results):
    return {"acc": float(results[0] == [row["shown"], "green"])}
"""
GENERATION = """
output_type: generate_until
doc_to_text: question
generation_kwargs: {max_new_tokens: 8, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
CHOICE = """
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""
ROUNDS = """
output_type: generate_until_multi_round
doc_to_text: !function helpers.rounds
process_results: !function helpers.score_rounds
generation_kwargs: {max_new_tokens: 8}
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def write_tasks(folder, rows):
    (folder / "helpers.py").write_text(HELPERS)
    (folder / "rows.json").write_text(json.dumps(rows))
    data = {"data_files": {"test": str(folder / "rows.json")}, "cache_dir": str(folder / "cache")}
    shared = f"dataset_path: json\ndataset_kwargs: {json.dumps(data)}\ntest_split: test\n"
    shared += "doc_to_visual: !function helpers.pictures\ndoc_to_target: answer\n"
    for name, own in {"said": GENERATION, "chosen": CHOICE, "rounds": ROUNDS}.items():
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{shared}{own}")
    return folder


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="module")
def tasks(talker, tmp_path_factory):
    rows = [
        {"image": str(talker.quiz.with_name(f"{shown}.png")), "shown": shown, "question": QUESTION}
        | {"answer": answer.lower().strip("."), "choices": COLOURS}
        for shown, answer in QUIZ
    ]
    return write_tasks(tmp_path_factory.mktemp("tasks"), rows)


def command(model, tasks, folder, *options):
    words = [
        "eval",
        model,
        "--include-path",
        tasks,
        "--log-dir",
        folder,
        "--json",
        folder / "report.json",
        *options,
    ]
    return [str(word) for word in words]


def read_results(folder):
    return json.loads((folder / "report.json").read_text())["results"]


def test_generation_likelihood_and_rounds_give_the_known_score(talker, tasks, tmp_path, capsys):
    cli.main(
        command(talker.model, tasks, tmp_path, "--tasks", "said", "chosen", "rounds", "--early-exit", 100)
    )
    scores = [(each["task"], each["accuracy"], each["mean_exit_depth"]) for each in read_results(tmp_path)]
    assert scores == [("said", SCORE, 4), ("chosen", SCORE, 4), ("rounds", 1, 4)]
    printed = capsys.readouterr()
    assert (len(printed.out.splitlines()), printed.err) == (4, "")


def test_two_ranks_share_an_odd_number_of_questions(talker, tasks, tmp_path):
    run_ranks(
        2, cli.main, command(talker.model, tasks, tmp_path, "--tasks", "said", "--depths", 4, "--limit", 7)
    )
    [result] = read_results(tmp_path)
    assert (result["accuracy"], result["exit_depths"]) == (pytest.approx(6 / 7), {"4": 7})


def test_lmms_eval_finds_the_plug_in_and_knows_the_papers_tasks(talker, tasks):
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.tasks import TaskManager
    from lmms_eval.utils import load_yaml_config

    manager = TaskManager(include_path=str(tasks))
    report = simple_evaluate(
        "hive", f"pretrained={talker.model},depth=4", tasks=["said"], task_manager=manager
    )
    assert report["results"]["said"]["exact_match,none"] == SCORE
    for task, benchmark in BENCHMARKS.items():
        definition = load_yaml_config(manager.task_index[task]["yaml_path"], mode="simple")
        assert benchmark.metric in [each["metric"] for each in definition["metric_list"]]


def test_on_real_pictures_it_agrees_with_our_own_accuracy(talker, real_data, tmp_path):
    generator = Generator.from_pretrained(talker.model)
    photos = sorted((real_data / "coco_captions" / "images").iterdir())[:12]
    said = [generator.ask(QUESTION, [photo], depth=4, max_new_tokens=8).text for photo in photos]
    rows = [
        {"image": str(photo), "question": QUESTION, "answer": COLOURS[index % 3], "choices": COLOURS}
        | {"instruction": QUESTION, "response": COLOURS[index % 3]}
        for index, photo in enumerate(photos)
    ]
    expected = sum(text == row["answer"] for text, row in zip(said, rows, strict=True)) / len(rows)
    assert 0 < expected < 1
    write_tasks(tmp_path, rows)
    for source in (
        ["--tasks", "said", "chosen"],
        ["--input", tmp_path / "rows.json", "--allow-outside-images"],
    ):
        cli.main(command(talker.model, tmp_path, tmp_path, "--depths", 4, *source))
        assert {round(each["accuracy"] - expected, 9) for each in read_results(tmp_path)} == {0}
