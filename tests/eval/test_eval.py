"""`hive-mega eval --input` and `hive-mega analyze`."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from hive_mega import Decoding, cli
from hive_mega.eval.latents import study_latents
from hive_mega.eval.paper import expand_suite
from hive_mega.eval.questions import read_questions, shuffle_images
from hive_mega.eval.results import make_result, table_line
from tests.support.ranks import run_ranks
from tests.support.talker import QUESTION, QUIZ, SCORE

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def evaluate(talker, run_command, tmp_path):
    def results(*options, questions=talker.quiz):
        run_command("eval", talker.model, "--input", questions, "--json", tmp_path / "report.json", *options)
        return json.loads((tmp_path / "report.json").read_text())["results"]

    return results


def test_accuracy_at_each_depth(evaluate, capsys):
    results = evaluate("--depths", 2, 4)
    assert [(each["depth"], each["accuracy"], each["exit_depths"]) for each in results] == [
        (2, SCORE, {"2": 8}),
        (4, SCORE, {"4": 8}),
    ]
    assert [answer["given"] for answer in results[1]["answers"]] == [picture for picture, _ in QUIZ]
    assert capsys.readouterr().out.count("75.00%") == 2
    [early] = evaluate("--early-exit", 100)
    assert (early["accuracy"], early["mean_exit_depth"]) == (SCORE, 4)


def test_the_blind_control_never_shows_a_question_its_own_image(evaluate, questions):
    [blind] = evaluate("--depths", 4, "--shuffle-images", "--limit", 6)
    assert (blind["accuracy"], blind["questions"]) == (0, 6)
    for question, shuffled in zip(questions, shuffle_images(questions, seed=0), strict=True):
        assert all(own != other for own, other in zip(question.images, shuffled.images, strict=True))


def test_two_ranks_report_what_one_does(talker, evaluate, tmp_path):
    report = tmp_path / "ranks.json"
    run_ranks(
        2, cli.main, ["eval", str(talker.model), f"--input={talker.quiz}", "--depths=4", f"--json={report}"]
    )
    assert json.loads(report.read_text())["results"] == evaluate("--depths", 4)


def test_each_reply_of_a_conversation_is_a_question(tmp_path):
    texts = ["<image>a", "b", "<image>c", "d"]
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)
    ]
    (tmp_path / "talk.jsonl").write_text(json.dumps({"messages": turns, "images": ["1.png", "2.png"]}))
    questions, _ = read_questions([tmp_path / "talk.jsonl"])
    assert [(len(each.messages), len(each.images), each.expected) for each in questions] == [
        (1, 1, "b"),
        (3, 2, "d"),
    ]


def test_unusable_rows_are_counted_with_their_place(talker, evaluate, tmp_path, capsys):
    good = {"image": "red.png", "instruction": QUESTION, "response": "red"}
    rows = [good, {}, good | {"image": "none.png"}, good | {"instruction": "red " * 2000}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [result] = evaluate("--depths", 4, "--images", talker.quiz.parent, questions=tmp_path / "rows.jsonl")
    assert (result["accuracy"], result["questions"]) == (1, 1)
    assert [row["place"][-2:] for row in result["skipped"]] == [":2", ":3", ":4"]
    assert "skipped 3 of 4" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no question can be asked"):
        evaluate(questions=tmp_path / "rows.jsonl")


def quiz_with_missing_images(talker, folder, present, missing):
    names = ["red", "blue"] * (present // 2) + [f"gone-{index}" for index in range(missing)]
    rows = [{"image": f"{name}.png", "instruction": QUESTION, "response": name} for name in names]
    (folder / "holes.json").write_text(json.dumps(rows))
    return ("--images", talker.quiz.parent), {"questions": folder / "holes.json"}


@pytest.mark.parametrize(
    ("present", "missing", "limit"), [(2, 98, ()), (2, 7, ()), (8, 1, ("--max-skipped", 0.1))]
)
def test_too_many_skips_give_no_score(talker, evaluate, tmp_path, present, missing, limit):
    options, questions = quiz_with_missing_images(talker, tmp_path, present, missing)
    with pytest.raises(SystemExit, match=f"{missing} of {present + missing} .*gone-0.png.*--max-skipped"):
        evaluate(*options, *limit, **questions)
    assert not (tmp_path / "report.json").exists()


def test_sighted_and_blind_ask_the_same_questions_and_show_the_skips(talker, evaluate, tmp_path, capsys):
    options, questions = quiz_with_missing_images(talker, tmp_path, 6, 7)
    [sighted], [blind] = (
        evaluate(*options, "--max-skipped", 0.6, "--depths", 4, *more, **questions)
        for more in ((), ("--shuffle-images",))
    )
    assert (sighted["accuracy"], blind["accuracy"]) == (1, 0)
    assert [each["place"] for each in sighted["answers"]] == [each["place"] for each in blind["answers"]]
    assert sighted["skipped"] == blind["skipped"]
    scores = [line.split()[-2:] for line in capsys.readouterr().out.splitlines() if "exact_match" in line]
    assert scores == [["6", "7"]] * 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--tasks", "gqa", "--shuffle-images"], "--shuffle-images works only with --input"),
        (["--tasks", "gqa", "--max-skipped", "0"], "--max-skipped works only with --input"),
        (["--input", "a.json", "--depths", "1000000"], "less than or equal to 4096"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(run_command, options, complaint):
    with pytest.raises(SystemExit, match=complaint):
        run_command("eval", "no-model", *options)


def test_a_harmless_option_without_effect_is_named(evaluate, capsys):
    evaluate("--depths", 1, "--log-dir", "logs")
    assert capsys.readouterr().err == "--log-dir works only with --tasks, so it has no effect\n"


def test_perplexity_by_depth_is_the_plain_models(world, generator, plain, run_command, tmp_path):
    texts = ["red green blue", "one two three left right circle"]
    rows = [*({"text": text} for text in texts), {"question": "red", "answer": "blue"}]
    (tmp_path / "mixed.json").write_text(json.dumps(rows))
    run_command(
        "eval", world.init, "--input", tmp_path / "mixed.json", "--depths", 1, 3, "--json", tmp_path / "a"
    )
    results = json.loads((tmp_path / "a").read_text())["results"]
    assert [each["metric"] for each in results] == ["exact_match"] * 2 + ["perplexity"] * 2
    special, states = generator.tokenizer.special, generator.engine.initial_states(0)
    for result in results[2:]:
        losses = []
        for text in texts:
            ids = torch.tensor([special.begin_text, *generator.tokenizer.encode(text), special.end_text])
            logits = plain(ids[None], result["depth"], states[None, : len(ids)]).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none"))
        assert result["perplexity"] == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-4)


def test_a_report_replaces_only_a_report(talker, run_command):
    with pytest.raises(SystemExit, match="not an earlier report"):
        run_command("eval", talker.model, "--input", talker.quiz, "--json", talker.quiz)


def test_the_suite_needs_a_judge_only_when_asked_and_prints_beside_the_paper():
    unjudged, whole = expand_suite(["paper"], False), expand_suite(["paper", "gqa"], True)
    assert (len(unjudged), len(whole)) == (10, 11)
    assert set(whole) - set(unjudged) == {"mathvista_testmini_format"}
    fixed = make_result("mmstar", "average", 0.4, Decoding(depth=32), [[32]])
    assert table_line(fixed).split() == ["MMStar", "average", "32", "40.00%", "49.79%", "32.0", "1", "0"]
    adaptive = make_result("mmstar", "average", 0.4, Decoding(depth=32, exit_threshold=0.03), [[10, 4], [13]])
    assert table_line(adaptive).split()[2:] == ["<=32", "40.00%", "11.5", "17.7", "2", "0"]


def test_convergence_is_the_plain_models_distance_from_its_steady_state(generator, plain, prompts):
    prompt = prompts[1]
    latents = study_latents(generator, prompt, Decoding(depth=6))
    ids, first = (
        torch.tensor(prompt.input_ids[None]),
        generator.engine.initial_states(0)[None, : len(prompt.input_ids)],
    )
    fifth, steady = (plain(ids, depth, first, torch.from_numpy(prompt.tiles)).state[0] for depth in (5, 24))
    distance = (fifth - steady).norm(dim=-1)
    torch.testing.assert_close(
        torch.tensor(latents["distance"])[:, 4], distance / steady.norm(dim=-1), rtol=0, atol=1e-4
    )
    for path in latents["paths"]:
        assert 0 < np.hypot(*path["points"][5]) <= distance[path["position"]] + 1e-4


def test_analyze_draws_two_models_side_by_side(world, talker, run_command, tmp_path):
    options = ["--input", talker.quiz, "--depths", 2, 4, "--output", tmp_path, "--prompt", "$a^$ 日本"]
    run_command("analyze", talker.model, world.init, "--labels", "taught $^$", "random", *options)
    studies = json.loads((tmp_path / "analysis.json").read_text())
    scores = {label: [each["accuracy"] for each in study["results"]] for label, study in studies.items()}
    assert scores == {"taught $^$": [SCORE] * 3, "random": [0] * 3}
    for loop in (study["loop"] for study in studies.values()):
        gain = loop["loss_without_state"] - loop["loss"]
        assert gain and bool(loop["warning"]) == (gain < 0.001 + loop["loss"] / 100)
    assert "the loop is not in use: at depth 4" in studies["taught $^$"]["loop"]["warning"]
    for name in ("accuracy", "exit_depths", "convergence", "trajectories"):
        with Image.open(tmp_path / f"{name}.png") as picture:
            assert np.ptp(np.asarray(picture.convert("RGB")), axis=-1).max() > 100, (
                "nothing is drawn in colour"
            )
