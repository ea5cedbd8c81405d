"""SmolLM2 and SmolVLM as they are published, on real images and questions."""

import json

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from PIL import Image

from hive_mega import cli
from hive_mega.data.encoding.prompts import encode_conversation
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from tests.data.examples import open_corpus, write_lines

pytestmark = pytest.mark.long
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def words_of(row):
    return [turn["value"].replace("<image>", "").strip() for turn in row["conversations"]]


def images_of(row):
    return [row["image"]] if isinstance(row["image"], str) else row["image"]


def chat_of(row):
    chat = [
        {"role": ("user", "assistant")[place % 2], "content": [{"type": "text", "text": text}]}
        for place, text in enumerate(words_of(row))
    ]
    chat[0]["content"][:0] = [{"type": "image"}] * len(images_of(row))
    return chat


def as_bytes(pixel_values):
    return np.rint((np.array(pixel_values[0]) * 0.5 + 0.5) * 255)


@pytest.fixture(scope="module")
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(SMOLVLM, backend="pil")


@pytest.mark.parametrize(("name", "max_tiles"), [("chartqa_owid", 4), ("coco_captions", 1), ("nlvr", 4)])
def test_small_preprocesses_as_smolvlms_processor_does(processor, real_data, tmp_path, name, max_tiles):
    folder = real_data / name
    rows = json.loads((folder / "train.json").read_bytes())[:6]
    command = ["preprocess", "--recipe", "small", "--stage", "3", f"data.max_tiles={max_tiles}"]
    command += ["--input", str(write_lines(tmp_path / "rows.jsonl", rows)), "--images", str(folder)]
    cli.main([*command, "--output", str(tmp_path / "data"), "--preview", str(tmp_path / "preview.png")])
    samples = list(open_corpus(tmp_path / "data"))
    assert len(samples) == len(rows)
    for row in rows:
        expected = processor(
            text=processor.apply_chat_template(chat_of(row)),
            images=[Image.open(folder / each).convert("RGB") for each in images_of(row)],
            size={"longest_edge": 512 * int(max_tiles**0.5)},
        )
        alike = [each for each in samples if each.input_ids.tolist() == expected["input_ids"][0]]
        sample = next(
            each for each in alike if np.array_equal(each.tiles, as_bytes(expected["pixel_values"]))
        )
        answers = "".join(f" {text}<end_of_utterance>" for text in words_of(row)[1::2])
        assert processor.decode(sample.input_ids[sample.supervised]) == answers


def test_a_prompt_is_the_processors_at_its_own_tiling(processor, real_data):
    folder, tokenizer = real_data / "chartqa_owid", Tokenizer.load(SMOLVLM)
    row = json.loads((folder / "test.json").read_bytes())[0]
    image = Image.open(folder / row["image"]).convert("RGB")
    encoding = Encoding(512, 64, tokenizer.style.images.max_tiles, 8192, "smolvlm")
    prompt = encode_conversation(words_of(row)[0], [image], tokenizer, encoding)
    text = processor.apply_chat_template(chat_of(row)[:1], add_generation_prompt=True)
    expected = processor(text=text, images=[image])
    assert prompt.input_ids.tolist() == expected["input_ids"][0]
    np.testing.assert_array_equal(prompt.tiles, as_bytes(expected["pixel_values"]))
    assert tokenizer.stop_ids == (49279,)
    assert tokenizer.vocab_size == 49280


def test_smollm2s_prompts_and_replies_are_its_tokenizers(real_data):
    from transformers import AutoTokenizer

    reference, tokenizer = AutoTokenizer.from_pretrained(SMOLLM), Tokenizer.load(SMOLLM)
    assert (tokenizer.vocab_size, tokenizer.special.image, tokenizer.stop_ids) == (49152, 49152, (2,))
    for row in json.loads((real_data / "chartqa_owid" / "train.json").read_bytes()):
        question, answer, *_ = words_of(row)
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        sample = encode_conversation(question, [], tokenizer, Encoding(1, 0, 1, 8192), answer)
        prompt = reference.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=True)
        assert sample.input_ids[~sample.supervised].tolist() == prompt["input_ids"]
        whole = reference.apply_chat_template(chat, return_dict=True)["input_ids"]
        assert sample.input_ids.tolist() == whole[:-1]  # A line break follows the end of the turn.


def test_spaces_before_a_digit_are_split_as_the_tokenizers_file_says():
    text, file = "x\n\n1. y  12", hf_hub_download(SMOLLM, "tokenizer.json")
    assert Tokenizer.load(SMOLLM).encode(text) == tokenizers.Tokenizer.from_file(file).encode(text).ids
