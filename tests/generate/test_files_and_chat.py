"""`generate --input` and `generate --chat`."""

import io
import json
import shutil

import pytest

from hive_mega import cli
from tests.support.ranks import run_ranks
from tests.support.talker import QUESTION

pytestmark = pytest.mark.usefixtures("one_thread")


def lines_of(path):
    return [*map(json.loads, path.read_text().splitlines())]


def test_each_row_gets_a_line_whatever_its_layout(talker, run_command, tmp_path, capsys):
    rows = [
        {"id": 7, "image": "red.png", "prompt": QUESTION},
        {"image": "blue.png", "messages": [{"role": "user", "content": QUESTION}]},
        {"image": "none.png", "question": QUESTION},
        {"image": "green.png", "question": QUESTION, "answer": "red"},
        {"image": "red.png", "text": QUESTION},
        {
            "image": "red.png",
            "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ""}],
        },
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    files = (
        "--input",
        tmp_path / "rows.json",
        "--images",
        talker.quiz.parent,
        "--output",
        tmp_path / "out.jsonl",
    )
    run_command("generate", talker.model, *files, "--depth", 4)
    lines = lines_of(tmp_path / "out.jsonl")
    assert [line.get("answer") for line in lines] == ["red", "blue", None, "green", "red", "red"]
    assert {line["question"] for line in lines} == {QUESTION}
    assert lines[0]["id"] == 7 and "missing image" in lines[2]["skipped"]
    assert "skipped 1" in capsys.readouterr().err


def test_a_second_call_answers_what_was_missing_and_notices_other_images(talker, run_command, tmp_path):
    rows = [{"image": f"{index}.png", "question": QUESTION, "label": 0} for index in range(2)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    words = "generate", talker.model, "--input", tmp_path, "--output", tmp_path / "out.jsonl", "--depth", 4
    shutil.copy(talker.quiz.with_name("red.png"), tmp_path / "1.png")
    with pytest.raises(SystemExit, match="1 of 2 questions cannot be asked"):
        run_command(*words, "--max-skipped", 0)
    run_command(*words)
    shutil.copy(talker.quiz.with_name("blue.png"), tmp_path / "0.png")
    run_command(*words)
    assert [line["answer"] for line in lines_of(tmp_path / "out.jsonl")] == ["blue", "red"]
    shutil.copy(tmp_path / "0.png", tmp_path / "1.png")
    with pytest.raises(SystemExit, match=r"line 2 .* choose another --output"):
        run_command(*words)


def test_sampled_answers_resume_from_a_cut_file_and_refuse_other_settings(world, run_command, tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_bytes("\ufeffred\r\n\r\nred\r\nblue circle\r\nred".encode())
    words = ["generate", world.init, "--input", prompts, "--depth=2", "--temperature=2", "--max-new-tokens=4"]
    run_command(*words, "--output", output)
    whole = output.read_bytes()
    assert [(line["place"][-1], line["question"]) for line in lines_of(output)][:2] == [
        ("1", "red"),
        ("3", "red"),
    ]
    assert len({line["answer"] for line in lines_of(output)}) == 4
    for kept in (3, whole.index(b"\n") + 40, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:kept])
        run_command(*words, "--output", output)
        assert output.read_bytes() == whole
    for changed in (["--output", output, "--seed=1"], ["--output", prompts]):
        with pytest.raises(SystemExit, match="choose another --output"):
            run_command(*words, *changed)
    assert output.read_bytes() == whole and prompts.read_bytes().endswith(b"red")
    run_ranks(2, cli.main, [*map(str, words), f"--output={tmp_path / 'ranks.jsonl'}"])
    assert (tmp_path / "ranks.jsonl").read_bytes() == whole


def test_a_chat_remembers_its_turns_and_outlives_a_mistake(
    world, generator, questions, run_command, monkeypatch, capsys
):
    [image], settings = questions[1].images, {"depth": 2, "max_new_tokens": 4, "temperature": 3.0}
    typed = [
        "one",
        "/image none.png",
        "/dept 3",
        f"/image '{image}'",
        "two",
        "/new",
        "/depth 3",
        "one",
        "/quit",
        "no",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    run_command(
        "generate", world.init, "--chat", *(f"--{k.replace('_', '-')}={v}" for k, v in settings.items())
    )
    first = generator.ask("one", **settings).text
    second = generator.ask(
        [("user", "one"), ("assistant", first), ("user", "<image>two")], [image], **settings
    ).text
    anew = generator.ask("one", **settings | {"depth": 3}).text
    printed = capsys.readouterr()
    assert printed.out == f"{first}\n{second}\n{anew}\n"
    assert "missing image" in printed.err and "/depth N" in printed.err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "needs a --prompt"),
        (["--input", "a.json"], "needs an --output"),
        (["--input", "a.json", "--prompt", "a"], "--prompt works only without --input"),
        (["--prompt", "a", "--max-skipped", 0], "--max-skipped works only with --input"),
    ],
)
def test_options_that_do_not_go_together_are_refused(run_command, words, complaint):
    with pytest.raises(SystemExit, match=complaint):
        run_command("generate", "no-model", *words)
