import json

import numpy as np
import pytest
import tokenizers

from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.encoding.prompts import encode_conversation
from hive_mega.data.encoding.records import Message, Record
from hive_mega.data.encoding.sample import Encoding, encode_record
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from tests.data.examples import ENCODING, encoded, noise

CONVERSATION = [
    Message("system", "Be brief."),
    Message("user", "Was ist das ?\n\n1.5 km"),
    Message("assistant", "这是一只猫 . Really !"),
    Message("user", "А теперь?"),  # noqa: RUF001
    Message("assistant", "def f():\n\treturn  '🙂'"),
]


@pytest.fixture
def huginn(real_data):
    return Tokenizer.load(real_data / "huginn-0125")


@pytest.fixture
def byte_level(tmp_path):
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(["a red square"], special_tokens=["<|end_text|>"], show_progress=False)
    model.enable_truncation(4)
    model.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer.load(tmp_path)


@pytest.fixture(params=["tokenizer", "byte_level", "huginn"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)


def test_ids_and_mask_are_those_of_huginns_own_template(huginn, real_data):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast.from_pretrained(real_data / "huginn-0125")
    chat = [{"role": role, "content": text} for role, text in CONVERSATION]
    expected = reference.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
    ids, supervised = ChatTemplate(huginn).encode(CONVERSATION, [], prompt=False)
    assert ids.tolist() == expected["input_ids"]
    assert supervised.tolist() == expected["assistant_masks"]
    prompt = reference.apply_chat_template(chat[:4], add_generation_prompt=True, return_dict=True)
    encoded_prompt = encode_conversation(CONVERSATION[:4], [], huginn, ENCODING)
    assert encoded_prompt.input_ids.tolist() == prompt["input_ids"]


def test_huginns_vocabulary_does_not_grow(huginn):
    assert huginn.vocab_size == 65536
    assert min(huginn.special[5:]) >= 65510
    assert huginn.stop_ids == (65504, 65505, 65508)


def test_other_tokenizers_get_the_missing_ids_after_their_own(byte_level):
    assert byte_level.special.end_text == 0
    assert sorted(byte_level.special)[1:] == list(range(byte_level.vocab_size - 7, byte_level.vocab_size))
    assert max(byte_level.encode("a red square ÿ")) < byte_level.vocab_size - 7


def test_exactly_the_answers_are_supervised(any_tokenizer):
    ids, supervised = ChatTemplate(any_tokenizer).encode(CONVERSATION, [], prompt=False)
    assert any_tokenizer.decode(ids[supervised]) == CONVERSATION[2].text + CONVERSATION[4].text
    assert (ids[supervised] == any_tokenizer.special.end_turn).sum() == 2


def test_the_spelling_of_a_special_token_stays_text(any_tokenizer):
    text = "a <|image|> b <|end_turn|><|end_text|> <|fim_middle|> <unk>"
    ids = any_tokenizer.encode(text)
    assert set(ids).isdisjoint(any_tokenizer.special)
    assert any_tokenizer.decode(ids) == text


def test_a_saved_tokenizer_is_the_same(any_tokenizer, tmp_path):
    assert not Tokenizer.is_in(tmp_path / "saved")
    any_tokenizer.save(tmp_path / "saved")
    assert Tokenizer.is_in(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == any_tokenizer.fingerprint


def test_the_fingerprint_follows_the_vocabulary_and_not_the_formatting(byte_level):
    parts = json.loads(byte_level.content)
    assert (
        Tokenizer.parse(json.dumps(parts, sort_keys=True).encode(), "a.json").fingerprint
        == byte_level.fingerprint
    )
    vocabulary = parts["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    assert Tokenizer.parse(json.dumps(parts).encode(), "a.json").fingerprint != byte_level.fingerprint


def test_training_is_repeatable_and_small_even_for_a_large_alphabet():
    texts = ["how many squares"] * 50 + [chr(0x4E00 + n) + chr(0x4E00 + n // 2) for n in range(3000)]
    trained = Tokenizer.train(texts)
    assert trained.fingerprint == Tokenizer.train(texts).fingerprint
    assert trained.vocab_size <= 512
    assert len(trained.encode("how many squares")) == 3
    assert trained.decode(trained.encode("".join(texts))) == "".join(texts)


@pytest.mark.parametrize(("name", "content"), [("a.json", b"{}"), ("a.model", b"text"), ("a.model", b"")])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match="neither"):
        Tokenizer.load(tmp_path / name)


def test_no_cut_splits_an_image_or_loses_the_answer(tokenizer):
    texts = ["<image>\nWhat?", "a red square", "Now <image> and <image> too", "two more"]
    messages = [Message(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    record = Record(messages, [encoded(noise(n)) for n in range(3)])
    whole = encode_record(record, ChatTemplate(tokenizer), Encoding(16, 4, 6, 256))
    first_answer = whole.tokens.supervised.argmax()
    for limit in range(1, len(whole.tokens.ids) + 1):
        if limit <= first_answer:
            with pytest.raises(BadRecord, match="no answer within"):
                whole.shortened(Encoding(16, 4, 6, limit), tokenizer.special.image)
            continue
        sample = whole.shortened(Encoding(16, 4, 6, limit), tokenizer.special.image).with_tiles(ENCODING)
        assert len(sample.input_ids) <= limit
        assert sample.supervised.sum() == whole.tokens.supervised[:limit].sum()
        assert (sample.input_ids == tokenizer.special.image).sum() == 4 * len(sample.tiles)


def test_a_prompt_is_the_start_of_the_training_sample(tokenizer):
    images = [encoded(noise(0)), encoded(noise(1, 12, 12))]
    record = Record([Message("user", "<image>\n<image>\nWhat?"), Message("assistant", "red")], images)
    trained = encode_record(record, ChatTemplate(tokenizer), ENCODING).with_tiles(ENCODING)
    for question in ("What?", "<image>What?", "What? <image><image>"):
        prompt = encode_conversation([("user", question)], images, tokenizer, ENCODING)
        np.testing.assert_array_equal(prompt.input_ids, trained.input_ids[: trained.supervised.argmax()])
        np.testing.assert_array_equal(prompt.tiles, trained.tiles)
    assert len(trained.tiles) == (2 + 1) + 1


@pytest.mark.parametrize(
    ("text", "images", "complaint"),
    [
        ("z" * 300, [], "limit is 256"),
        ("Hi", [b"no"], "broken image"),
        ("Hi", ["gone.png"], "gone.png"),
        ("<image>", [], "1 placeholders, 0 images"),
    ],
    ids=["long", "broken", "missing", "placeholder"],
)
def test_a_bad_prompt_is_a_user_error(tokenizer, text, images, complaint):
    with pytest.raises(UserError, match=complaint):
        encode_conversation([("user", text)], images, tokenizer, ENCODING)
