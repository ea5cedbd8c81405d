"""Every way to write the same conversations gives the same shards."""

import base64
import csv
import gzip
import io
import json
import lzma
import tarfile
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hive_mega.data.encoding.records import Message
from hive_mega.data.reading.json_rows import json_rows
from hive_mega.errors import UserError
from tests.data.examples import (
    answer,
    encoded,
    llava,
    noise,
    notes,
    open_corpus,
    read_records,
    report,
    shards,
    write_lines,
)

RED, BLUE = encoded(noise(1), "JPEG"), encoded(noise(2))
ASK = "Describe the image."
ROWS = [
    llava(f"<image>\n{ASK}", "Ein Würfel", image="a.jpg", id=1),
    llava("Two and two?", "4", id=1),
    llava("<image>\nCount", "2.5", "Again", "3", image="b.png"),
]
EMBEDDED = [RED, None, BLUE]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "数据 set[1],x"
    folder.mkdir()
    (folder / "a.jpg").write_bytes(RED)
    (folder / "b.png").write_bytes(BLUE)
    return folder


def write(path, text):
    path.write_bytes(text.encode())
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def respelled(*replacements):
    def variant(folder):
        text = json.dumps(ROWS)
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        return write(folder / "rows.json", text)

    return variant


def windows_array(folder):
    return write(folder / "rows.json", "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"))


def windows_lines_named_json(folder):
    lines = (json.dumps(row, ensure_ascii=False) for row in ROWS)
    return write(folder / "rows.json", "\ufeff\r\n" + "\r\n  \r\n".join(lines))


def odd_file_name(folder):
    (folder / "картинка 1.png").write_bytes(RED)
    return respelled(("a.jpg", "./картинка 1.png"))(folder)


def glob_of_parts(folder):
    for number, row in enumerate(ROWS):
        write(folder / f"part-{number}.json", json.dumps(row, indent=1))
    return f"{folder.parent}/*/part-*.json"


def parquet_subsets(folder):
    rows = [
        {"conversations": row["conversations"], "image": {"bytes": image, "path": None}, "source": "x"}
        for row, image in zip(ROWS, EMBEDDED, strict=True)
    ]
    rows[1] = {"instruction": "Two and two?", "response": "4", "tags": None}
    for number, row in enumerate(rows):
        (folder / f"{number}(cauldron,llava)[x]").mkdir()
        pq.write_table(pa.Table.from_pylist([row]), folder / f"{number}(cauldron,llava)[x]" / "train.parquet")
    return folder


def parquet_with_null_image(folder):
    rows = [
        row | {"image": image and {"bytes": image, "path": "x"}}
        for row, image in zip(ROWS, EMBEDDED, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=2)
    return folder / "rows.parquet"


def internvl_meta(folder):
    write_lines(
        folder / "notes" / "rows.jsonl", [ROWS[0], ROWS[1] | {"image": ""}, ROWS[2] | {"image": ["b.png"]}]
    )
    write(
        folder / "meta.json",
        json.dumps({"one": {"root": ".", "annotation": "notes/rows.jsonl", "repeat_time": 1}}),
    )
    return folder


def typed_parts(folder):
    def chat(*contents, **fields):
        return {
            "messages": [
                {"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)
            ],
            **fields,
        }

    uri = "data:image/jpeg;base64," + base64.b64encode(RED).decode()
    rows = [
        chat([{"type": "text", "text": ASK}, {"type": "image_url", "image_url": {"url": uri}}], "Ein Würfel"),
        chat("Two and two?", [{"type": "text", "text": "4"}], images=[]),
        chat([{"type": "image"}, {"type": "text", "text": "Count"}], "2.5", "Again", "3", images=["b.png"]),
    ]
    return write_lines(folder / "rows.jsonl", rows)


def webdataset(folder):
    members = {
        "./0.jpg": RED,
        "./0.txt": "Ein Würfel\n".encode(),
        "./0.json": b'{"width": 24}',
        "./._1.json": b"?",
    }
    members |= {"1.json": json.dumps(ROWS[1]).encode(), "2.json": json.dumps(ROWS[2]).encode(), "2.png": BLUE}
    return write_tar(folder / "rows.tar", members)


def compressed(suffix, compress):
    def variant(folder):
        (folder / f"rows.jsonl{suffix}").write_bytes(compress("\n".join(map(json.dumps, ROWS)).encode()))
        return folder

    return variant


def spreadsheet(delimiter):
    def variant(folder):
        with (folder / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
            table = csv.writer(file, delimiter=delimiter)
            table.writerow([" Image", "Question", "ANSWER", "history"])
            table.writerows([["a.jpg", ASK, "Ein Würfel", ""], [], ["", "Two and two?", "4"]])
            table.writerow(["b.png", "Again", "3", json.dumps([["Count", "2.5"]])])
        return folder

    return variant


def arrow(create):
    def variant(folder):
        table = pq.read_table(source := parquet_with_null_image(folder))
        source.unlink()
        with create(folder / "rows.arrow", table.schema) as writer:
            writer.write_table(table)
        return folder

    return variant


def shuffled_tar_gz(folder):
    members = {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(ROWS)}
    plain = write_tar(folder.parent / "rows.tar", members | {"2.png": BLUE, "0.jpg": RED})
    (folder / "rows.tar.gz").write_bytes(gzip.compress(plain.read_bytes()))
    return folder


VARIANTS = {
    "gzip": compressed(".gz", gzip.compress),
    "xz": compressed(".xz", lzma.compress),
    "zstd": compressed(".zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    **{f"csv {delimiter!r}": spreadsheet(delimiter) for delimiter in ",;\t"},
    "arrow stream": arrow(pa.ipc.new_stream),
    "arrow file": arrow(pa.ipc.new_file),
    "roles": respelled(('"human"', '"User"'), ('"gpt"', '" ASSISTANT"')),
    "messages": respelled(("conversations", "messages"), ('"from"', '"role"'), ('"value"', '"content"')),
    "numbers": respelled(('"4"', "4"), ('"2.5"', "2.5")),
    "placeholder last": respelled((f"<image>\\n{ASK}", f"{ASK}\\n<image>")),
    "placeholder tight": respelled(("<image>\\n", " <image>")),
    "no placeholder": respelled(("<image>\\n", "")),
} | {
    variant.__name__: variant
    for variant in (
        windows_array,
        windows_lines_named_json,
        odd_file_name,
        glob_of_parts,
        parquet_subsets,
        parquet_with_null_image,
        internvl_meta,
        typed_parts,
        webdataset,
        shuffled_tar_gz,
    )
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_shards_of_the_clean_file(make_data, folder, name):
    clean = make_data(write(folder / "clean.json", json.dumps(ROWS)))
    (folder / "clean.json").unlink()
    assert report(clean)["written"] == 3
    assert shards(make_data(VARIANTS[name](folder))) == shards(clean)


def test_images_among_the_words_and_in_later_turns_stay_there(folder):
    row = llava("Is <image> like <image>?", "No", "<image><image>", "Yes", system_prompt="Be brief.")
    ((_, record),) = read_records(
        [write_lines(folder / "a.jsonl", [row | {"images": ["a.jpg", "b.png"] * 2}])]
    )
    assert record.messages[:2] == [
        Message("system", "Be brief."),
        Message("user", "Is <image> like <image>?"),
    ]
    assert record.messages[3].text == "<image>\n<image>"
    assert [path.name for path in record.images] == ["a.jpg", "b.png"] * 2


@pytest.mark.parametrize("placeholder", ["<image>", "<IMG_CONTEXT>"])
def test_a_placeholder_in_typed_text_is_not_doubled(folder, placeholder):
    parts = [
        {"type": "image_url", "image_url": {"url": "a.jpg"}},
        {"type": "text", "text": f"Is {placeholder} red?"},
    ]
    ((_, record),) = read_records([write_lines(folder / "a.jsonl", [llava(parts, "No")])])
    assert record[:2] == ([("user", "Is <image> red?"), ("assistant", "No")], [folder / "a.jpg"])


def test_subsets_can_be_excluded(make_data, folder):
    data = make_data(parquet_subsets(folder), exclude=["*/0(*", "*/2(*"])
    assert (report(data)["read"], answer(open_corpus(data), 0)) == (1, "4")


def test_a_meta_file_repeats_thins_and_retiles(make_data, folder, monkeypatch):
    for name in "ab":
        write_lines(folder / f"{name}.jsonl", [llava("?", f"{name}{n}", image="a.jpg") for n in range(4)])
    meta = {
        "a": {"root": ".", "annotation": "a.jsonl", "repeat_time": 2},
        "b": {"root": ".", "annotation": "b.jsonl", "repeat_time": 0.5, "max_dynamic_patch": 1},
    }
    monkeypatch.chdir(folder)
    data = make_data(write(folder.parent / "meta.json", json.dumps(meta)))
    corpus = open_corpus(data)
    found = sorted((answer(corpus, i), len(corpus[i].tiles)) for i in range(len(corpus)))
    assert found == [(f"a{n // 2}", 3) for n in range(8)] + [("b1", 1), ("b3", 1)]
    assert [report(data)[key] for key in ("read", "repeated", "left_out", "written")] == [8, 4, 2, 10]


def test_each_bad_row_is_listed_with_its_place_and_reason(make_data, folder):
    (folder / "half.jpg").write_bytes(RED[:-60])
    (folder / "empty.png").touch()
    (folder.parent / "private.png").write_bytes(BLUE)
    (folder / "link.png").symlink_to(folder.parent / "private.png")
    bad = [
        ("missing image", llava("?", "!", image="gone.jpg")),
        ("missing image", llava("?", "!", image=".")),
        ("broken image", llava("?", "!", image="half.jpg")),
        ("broken image", llava("?", "!", image="empty.png")),
        ("broken JSON", '{"conversations": ['),
        ("placeholders do not match images", llava("<image><image>", "!", image="a.jpg")),
        ("placeholders do not match images", llava("<image>?", "!")),
        ("no answer", llava("?")),
        ("no answer", llava("?", " ")),
        ("no answer within max_tokens", llava("z" * 300, "!")),
        ("image outside the image folder", llava("?", "!", image="../private.png")),
        ("image outside the image folder", llava("?", "!", image=str(folder.parent / "private.png"))),
        ("image outside the image folder", llava("?", "!", image="link.png")),
        ("image is a URL", llava("?", "!", image="http://127.0.0.1/a.jpg")),
        ("record too large", llava("?", "z" * 1_000_001)),
        ("no conversation", {"words": "?"}),
        ("no conversation", "7"),
        ("malformed record", {"conversations": [{"from": "narrator", "value": "?"}]}),
        ("malformed record", {"conversations": [{"from": "human", "said": "?"}]}),
        ("malformed record", llava("?", "\ud83d")),
    ]
    file = write_lines(folder / "rows.jsonl", [ROWS[0], "", *(row for _, row in bad), llava("?", "z" * 300)])
    data = make_data(file)
    expected = [(str(file), row, reason) for row, (reason, _) in enumerate([*bad, ("cut", None)], 3)]
    assert [(note["file"], note["row"], note["reason"]) for note in notes(data)] == expected
    counts = report(data)
    assert (counts["read"], counts["written"], counts["cut"]) == (len(bad) + 2, 2, 1)
    assert sum(counts["skipped"].values()) == len(bad)
    assert report(make_data(file, allow_outside_images=True))["written"] == 5


def test_an_oversized_line_costs_only_its_row(folder, monkeypatch):
    monkeypatch.setattr("hive_mega.data.reading.json_rows.MAX_RECORD_BYTES", 200)
    file = write_lines(folder / "rows.jsonl", [llava("?", "z" * 900), ROWS[1]])
    (_, fault), (place, record) = read_records([file])
    assert (fault.reason, place, record.messages[1].text) == ("record too large", f"{file}:2", "4")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.json", json.dumps(ROWS)[:-30], "broken JSON at row 3"),
        ("a.json", json.dumps(ROWS).replace('"4"', "four"), "broken JSON at row 2"),
        ("a.json", "[]", "no rows"),
        ("a.json", "", "is empty"),
        ("a.parquet", "not parquet", "cannot read"),
        ("a.tar", "not tar", "cannot read"),
        ("a.jsonl.gz", "not gzip", "cannot read"),
        ("a.csv", 'question,answer\n"open,!\n', "stray quote"),
        ("a.csv", "answer,answer\n1,2\n", "'answer' is there twice"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.json", '{"one": {"annotation": "gone.jsonl"}}', "gone.jsonl does not exist"),
        ("a.json", '{"one": {"annotation": "a.json", "repeat_time": -1}}', "one.repeat_time"),
    ],
    ids=[
        "truncated",
        "syntax",
        "no rows",
        "empty",
        "parquet",
        "tar",
        "gzip",
        "quote",
        "twice",
        "lfs",
        "annotation",
        "repeat",
    ],
)
def test_an_unreadable_file_gives_one_line(make_data, folder, name, content, complaint):
    with pytest.raises(UserError, match=complaint) as error:
        make_data(write(folder / name, content))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("kept", [600, 2048, 2100])
def test_a_truncated_tar_is_not_taken_for_a_short_one(make_data, folder, kept):
    file = write_tar(folder / "a.tar", {f"{n}.json": json.dumps(ROWS[1]).encode() for n in range(4)})
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match="cannot read"):
        make_data(file)


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=9) | st.integers(), max_size=3)),
    st.integers(2, 40),
)
def test_an_array_gives_its_rows_wherever_the_blocks_end(rows, block):
    text = json.dumps(rows, indent=block % 2 or None)
    with mock.patch("hive_mega.data.reading.json_rows.BLOCK", block):
        assert [row.parse() for _, row in json_rows(lambda: io.StringIO(text))] == rows
