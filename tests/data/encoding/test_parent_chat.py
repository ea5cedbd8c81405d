"""Parents' templates and tiling, with transformers' tokenizers and processors as the reference."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.encoding.prompts import (
    encode_conversation,
    encode_rendered,
    is_rendered,
    render_conversation,
)
from hive_mega.data.encoding.records import Document, Message, Record
from hive_mega.data.encoding.sample import Encoding, encode_record
from hive_mega.data.encoding.sandbox import Template
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.generate.text import GrowingText
from tests.data.examples import ENCODING, encoded, noise
from tests.support.tokenizers import TEMPLATES, save_tokenizer

ENCODINGS = {"smolvlm": Encoding(32, 4, 9, 4096, "smolvlm"), "internvl": Encoding(24, 9, 6, 4096, "internvl")}
ROOMY = replace(ENCODING, max_tokens=4096)
WORDS = (
    "It is",
    "red",
    " ",
    "  ",
    "\n",
    "\n\n",
    "12",
    "?!",
    ".",
    "<",
    "<|im_",
    "é猫🙂",
    "Assistant:",
    "[INST]",
)
WORDS += ("{{ x }}", "{% y", "\ufdd0", "\ufdd060\ufdd0", "\ufdd2")
ENDS = {"llama": "<|eot|>", "metaspace": "</s>", "base": "<|endoftext|>", "smolvlm": "<end_of_utterance>"}
WITH_TEMPLATE = [kind for kind, template in TEMPLATES.items() if template]


class Parent:
    def __init__(self, folder, kind, **image_settings):
        self.folder, self.kind, self.encoding = folder, kind, ENCODINGS.get(kind, ROOMY)
        self.reference, self.tokenizer = (
            save_tokenizer(folder, kind, **image_settings),
            Tokenizer.load(folder),
        )
        self.end = ENDS.get(kind, "<|im_end|>")

    def encode(self, messages, prompt=False, muted=()):
        return ChatTemplate(self.tokenizer).encode(messages, [], prompt=prompt, muted=muted)

    def expected(self, messages, prompt=False):
        if self.kind not in ENCODINGS:
            chat = [{"role": role, "content": text} for role, text in messages]
            return self.reference.apply_chat_template(chat, add_generation_prompt=prompt, return_dict=True)
        chat = [{"role": role, "content": [text_part(text)]} for role, text in messages]
        ids = self.reference(text=self.reference.apply_chat_template(chat, add_generation_prompt=prompt))
        return {"input_ids": np.ravel(ids["input_ids"]).tolist()}

    def supervised_texts(self, tokens):
        edges = np.flatnonzero(np.diff(tokens.supervised, prepend=False, append=False))
        return [self.reference.decode(tokens.ids[start:end]) for start, end in edges.reshape(-1, 2)]


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    return {kind: Parent(tmp_path_factory.mktemp(kind), kind) for kind in TEMPLATES}


@pytest.fixture
def edited(parents, tmp_path):
    def load(kind, files):
        shutil.copytree(parents[kind].folder, tmp_path, dirs_exist_ok=True)
        for name, change in files.items():
            file = tmp_path / name
            if (
                name == "preprocessor_config.json"
            ):  # transformers 4 kept these settings in a file of their own.
                processor = json.loads((tmp_path / "processor_config.json").read_bytes())
                file.write_text(json.dumps(processor.pop("image_processor")))
                (tmp_path / "processor_config.json").write_text(json.dumps(processor))
            if isinstance(change, dict):
                change = json.dumps((json.loads(file.read_bytes()) if file.exists() else {}) | change)
            file.unlink() if change is None else file.write_text(change)
        return Tokenizer.load(tmp_path)

    return load


def text_part(text):
    return {"type": "text", "text": text}


def talk(*texts):
    return [Message(("user", "assistant")[place % 2], text) for place, text in enumerate(texts)]


def random_talk(seed):
    draw = random.Random(seed)
    texts = ("".join(draw.choices(WORDS, k=draw.randint(1, 6))) for _ in range(2 * draw.randint(1, 3)))
    return talk(*(text.strip() or "red" for text in texts))


@pytest.mark.parametrize("kind", WITH_TEMPLATE)
def test_ids_are_transformers_own_and_exactly_the_answers_are_supervised(parents, kind):
    parent = parents[kind]
    for seed in range(40):
        messages = random_talk(seed)
        if seed % 3 == 0 and kind != "metaspace":
            messages.insert(0, Message("system", "It is.\n\n"))
        muted = {len(messages) - 3} if seed % 2 else ()
        whole, prompt = parent.encode(messages, muted=muted), parent.encode(messages[:-1], prompt=True)
        assert whole.ids.tolist() == parent.expected(messages)["input_ids"]
        assert prompt.ids.tolist() == parent.expected(messages[:-1], prompt=True)["input_ids"]
        answers = [text for n, (role, text) in enumerate(messages) if role == "assistant" and n not in muted]
        if kind == "qwen":
            answers[-1] = f"<think>\n\n</think>\n\n{answers[-1]}"
        written = [text.removesuffix(parent.end) for text in parent.supervised_texts(whole)]
        assert [text.strip() for text in written] == answers
        assert (whole.ids[whole.supervised] == parent.tokenizer.special.end_turn).sum() == len(answers)
        if whole.ids[: len(prompt.ids)].tolist() == prompt.ids.tolist():
            assert whole.supervised[len(prompt.ids) - 1 :][:2].tolist() == [False, True]


def test_reasoning_is_supervised_where_the_template_keeps_it(parents):
    parent = parents["qwen"]
    messages = talk("why?", "<think>red</think>It is.", "why?", "<think> 12 </think> because")
    tokens = parent.encode(messages)
    assert tokens.ids.tolist() == parent.expected(messages)["input_ids"]
    assert parent.supervised_texts(tokens) == [
        "It is.<|im_end|>",
        "<think>\n12\n</think>\n\nbecause<|im_end|>",
    ]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_an_answer_is_shown_without_what_the_template_puts_before_it(parents, kind):
    parent = parents[kind]
    ids, supervised = parent.encode(talk("why?", "12 red\n\nblue"))
    tokens, text = ids[supervised].tolist(), GrowingText(parent.tokenizer, ["\n\n"])
    for count in range(1, len(tokens) + 1):
        if text.reaches_stop(tokens[:count]):
            break
        assert "12 red".startswith(text.certain())
    assert text.whole(tokens[:count]) == "12 red"


def test_a_special_token_that_swallows_a_space_is_not_supervised(parents, edited):
    parts = json.loads((parents["llama"].folder / "tokenizer.json").read_bytes())
    added = [token | {"rstrip": True} for token in parts["added_tokens"]]
    template = (
        "{% for turn in messages %} {{ turn.content }}{{ loop.cycle('<|head|>', '<|eot|>') }}{% endfor %}"
    )
    tokenizer = edited("llama", {"tokenizer.json": {"added_tokens": added}, "chat_template.jinja": template})
    ids, supervised = ChatTemplate(tokenizer).encode(talk("why?", "red"), [], prompt=False)
    assert ids[supervised].tolist() == [*tokenizer.encode("red"), tokenizer.special.end_turn]


def test_a_base_model_gets_a_template_of_its_own_tokens(parents):
    parent = parents["base"]
    tokens = parent.encode([Message("system", "Be brief."), *talk("why?", "because", "red?", "It is.")])
    text = "System: Be brief.\nUser: why?\nAssistant: because<|endoftext|>\n"
    text += "User: red?\nAssistant: It is.<|endoftext|>\n"
    assert tokens.ids.tolist() == parent.reference.encode(text)
    assert parent.supervised_texts(tokens) == [" because<|endoftext|>", " It is.<|endoftext|>"]
    assert parent.tokenizer.vocab_size == len(parent.reference)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_users_text_stays_text(parents, kind):
    parent = parents[kind]
    tokenizer, special = parent.tokenizer, [*parent.tokenizer.spellings]
    answer = "".join(tokenizer.spellings.values()) + " <|im_<|im_end|>end|> {{ 1 + 1 }}"
    question = answer.replace("<image>", "")
    tokens, harmless = parent.encode(talk(question, answer)), parent.encode(talk("a", "b"))
    assert [each for each in tokens.ids if each in special] == [
        each for each in harmless.ids if each in special
    ]
    assert question in tokenizer.decode(tokens.ids[~tokens.supervised])
    assert answer in tokenizer.decode(tokens.ids[tokens.supervised])
    [document] = ChatTemplate(tokenizer).encode_document(Document(answer), 4096)
    assert tokenizer.decode(document.ids) == answer


@pytest.mark.parametrize("kind", [*TEMPLATES, "huginn"])
def test_rendered_text_encodes_as_a_prompt_does(parents, tokenizer, kind):
    own, encoding = (
        (tokenizer, ROOMY) if kind == "huginn" else (parents[kind].tokenizer, parents[kind].encoding)
    )
    question = "Is it <|end_turn|> or <|im_end|> or </s>?"
    chat = [{"role": "user", "content": [{"type": "image"}, text_part(question)]}]
    chat += [{"role": "assistant", "content": "It is."}, {"role": "user", "content": "why?"}]
    text, turns = render_conversation(chat, own), talk(question, "It is.", "why?")
    assert is_rendered(text, own) and not is_rendered(question, own)
    ours = encode_rendered(text, [noise(0)], own, encoding)
    expected = encode_conversation(turns, [noise(0)], own, encoding)
    np.testing.assert_array_equal(ours.input_ids, expected.input_ids)
    np.testing.assert_array_equal(ours.tiles, expected.tiles)
    with pytest.raises(UserError, match=r"1 in the .*text, 0 images"):
        encode_rendered(text, [], own, encoding)
    with pytest.raises(UserError, match="neither text nor an image"):
        render_conversation([{"role": "user", "content": [{"type": "video"}]}], own)


def test_two_parts_do_not_join_into_a_special_token(parents):
    parent = parents["internvl"]
    chat = [{"role": "user", "content": [text_part("<|endof"), text_part("text|>")]}]
    sample = encode_rendered(
        render_conversation(chat, parent.tokenizer), [], parent.tokenizer, parent.encoding
    )
    assert "<|endoftext|>" in parent.tokenizer.decode(sample.input_ids)


@pytest.mark.parametrize("kind", ["llama", "metaspace", "base"])
def test_a_document_is_its_tokenizers_and_each_token_is_predicted_once(parents, kind):
    parent, text = parents[kind], "It is a red 猫.\n\n" * 9
    expected = [*parent.reference.encode(text), parent.reference.eos_token_id]
    for limit in (2, 7, 4096):
        parts = list(ChatTemplate(parent.tokenizer).encode_document(Document(text), limit))
        assert max(len(part.ids) for part in parts) <= limit
        assert [parts[0].ids[0], *np.concatenate([part.ids[part.supervised] for part in parts])] == expected


@pytest.mark.parametrize(
    ("kind", "settings", "max_tiles"),
    [
        ("smolvlm", {"size": {"longest_edge": 32}}, 1),
        ("smolvlm", {"size": {"longest_edge": 32}, "do_image_splitting": False}, 1),
        ("smolvlm", {"size": {"longest_edge": 128}}, 16),
        ("internvl", {}, 6),
        ("internvl", {"min_patches": 3, "max_patches": 4}, 4),
        ("internvl", {"max_patches": 1}, 1),
    ],
)
def test_images_become_the_processors_tokens_and_pixels(tmp_path, kind, settings, max_tiles):
    parent, draw = Parent(tmp_path, kind, **settings), random.Random(max_tiles)
    assert parent.tokenizer.style.images.max_tiles == max_tiles
    encoding, image = replace(parent.encoding, max_tiles=max_tiles), {"type": "image"}
    chat = [{"role": "user", "content": [image, text_part("It is"), image, text_part("why?")]}]
    text = parent.reference.apply_chat_template(chat, add_generation_prompt=True)
    sizes = [(40, 40), (120, 4), (4, 120), (64, 32), *(draw.choices(range(8, 200), k=2) for _ in range(20))]
    for pair in zip(sizes[::2], sizes[1::2], strict=True):
        images = [noise(0, *size) for size in pair]
        expected = parent.reference(text=text, images=images, do_normalize=False, do_rescale=False)
        sample = encode_conversation("<image>\nIt is\n<image>\nwhy?", images, parent.tokenizer, encoding)
        assert sample.input_ids.tolist() == np.ravel(expected["input_ids"]).tolist()
        pixels = np.array([np.asarray(each) for each in expected["pixel_values"]])
        np.testing.assert_array_equal(sample.tiles, pixels.reshape(sample.tiles.shape))


@pytest.mark.parametrize("kind", ["qwen", "smolvlm", "internvl"])
def test_no_cut_splits_an_image(parents, kind):
    tokenizer, encoding = parents[kind].tokenizer, replace(parents[kind].encoding, max_tiles=4)
    messages = talk("<image>\nWhat?", "a red square", "Now <image> and <image> too", "12 more")
    record = Record(messages, [encoded(noise(n)) for n in range(3)])
    whole = encode_record(record, ChatTemplate(tokenizer), encoding)
    for limit in range(whole.tokens.supervised.argmax() + 1, len(whole.tokens.ids) + 1):
        tokens, _, grids = whole.shortened(replace(encoding, max_tokens=limit), tokenizer.special.image)
        assert tokens.supervised.sum() == whole.tokens.supervised[:limit].sum()
        tiles = sum(grid.tiles for grid in grids)
        assert (tokens.ids == tokenizer.special.image).sum() == encoding.tokens_per_tile * tiles


def test_a_text_parents_image_token_is_the_only_id_past_its_own(parents):
    parent = parents["llama"]
    ids = encode_conversation("What?", [noise(0)], parent.tokenizer, ROOMY).input_ids
    assert parent.tokenizer.vocab_size == len(parent.reference)
    assert ids[ids >= len(parent.reference)].tolist() == [parent.tokenizer.special.image] * 3 * 4


def test_the_template_and_the_stops_travel_with_the_tokenizer(parents, edited, tmp_path):
    tokenizer, reference = (
        edited("llama", {"generation_config.json": {"eos_token_id": [7, 8]}}),
        parents["llama"],
    )
    assert {*tokenizer.stop_ids} == {7, 8, *reference.reference.convert_tokens_to_ids(["<|eot|>", "<|end|>"])}
    tokenizer.save(tmp_path / "saved")
    again = Tokenizer.load(tmp_path / "saved")
    assert (again.stop_ids, again.style) == (tokenizer.stop_ids, tokenizer.style)
    assert again.fingerprint == reference.tokenizer.fingerprint
    assert Tokenizer.load(tmp_path / "tokenizer.json").style is None


def test_image_tokens_are_special_even_where_the_file_does_not_say_so(parents, edited):
    folder = parents["smolvlm"].folder
    own = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added = [token | {"special": False} for token in own]
    files = {"tokenizer.json": {"added_tokens": added}, "tokenizer_config.json": {"added_tokens_decoder": {}}}
    tokenizer = edited("smolvlm", files)
    assert tokenizer.spellings == parents["smolvlm"].tokenizer.spellings
    assert {*tokenizer.encode("<row_1_col_1><global-img>")}.isdisjoint(tokenizer.spellings)


def test_a_processors_template_wins_and_counts_in_the_fingerprint(parents, edited):
    first, second, third = (f"{name}{TEMPLATES['internvl']}" for name in "123")
    named = [{"name": "tools", "template": "x"}, {"name": "default", "template": third}]
    files = {"chat_template.json": {"chat_template": first}, "chat_template.jinja": second}
    files["tokenizer_config.json"] = {"chat_template": named}
    found = [edited("internvl", files)]
    for name in ("chat_template.json", "chat_template.jinja"):
        found.append(edited("internvl", files | {name: None}))
        files[name] = "{}" if name.endswith("json") else None
    assert [each.style.template for each in found] == [first, second, third]
    assert len({each.fingerprint for each in (*found, parents["internvl"].tokenizer)}) == 4


def test_tokens_that_only_the_settings_add_are_special_too(edited, tmp_path):
    from transformers import AutoTokenizer

    template = "{% for turn in messages %}<think>{{ turn.content }}<new>{% endfor %}"
    settings = {"additional_special_tokens": ["<think>", "<new>"]}
    tokenizer = edited("qwen", {"tokenizer_config.json": settings, "chat_template.jinja": template})
    reference = AutoTokenizer.from_pretrained(tmp_path)
    ids, _ = ChatTemplate(tokenizer).encode(talk("why?", "red"), [], prompt=False)
    assert ids.tolist() == reference.encode("<think>why?<new><think>red<new>")
    assert tokenizer.special.end_turn == ids[-1] == tokenizer.vocab_size - 1
    assert {*tokenizer.encode("<think><new>")}.isdisjoint(ids[[0, -1]])


@pytest.mark.parametrize(
    ("kind", "file", "change", "complaint"),
    [
        ("smolvlm", "preprocessor_config.json", {"resample": 2}, "resample=2"),
        ("smolvlm", "preprocessor_config.json", {"size": {"longest_edge": 100}}, "size="),
        ("smolvlm", "preprocessor_config.json", {"do_image_splitting": False}, "size="),
        ("smolvlm", "processor_config.json", {"image_seq_len": 5}, "image_seq_len=5"),
        ("internvl", "preprocessor_config.json", {"do_center_crop": True}, "do_center_crop"),
        ("internvl", "preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("internvl", "preprocessor_config.json", {"max_patches": 0}, "max_"),
        ("llama", "tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("llama", "tokenizer_config.json", "[", "not a JSON object"),
        ("llama", "hive-chat.json", {"version": 99}, "newer hive-mega"),
        ("llama", "chat_template.jinja", "{% for %}", "chat template of .* cannot be used"),
        ("llama", "chat_template.jinja", "Hello", "leaves out the words"),
        ("llama", "chat_template.jinja", "{{ 'a' * 10**12 }}", "too much text"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(edited, kind, file, change, complaint):
    with pytest.raises(UserError, match=complaint):
        edited(kind, {file: change})


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "too long"),
        (
            "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "much",
        ),
        ("{{ 9 ** (9 ** 9) }}", "too long"),
        ("{{ '%99999999999s' % 'a' }}", "too long"),
        ("{{ '%99999999999s' | format('a') }}", "too long"),
        ("{{ '{:99999999999}'.format('a') }}", "too long"),
        ("{{ '{:{}}'.format('a', '99999999999') }}", "width from an argument"),
        ("{{ '%*s' % (99999999999, 'a') }}", "width from an argument"),
        ("{{ 'a' | center(99999999999) }}", "too much"),
    ],
)
def test_a_template_can_neither_escape_nor_run_away(source, complaint):
    with pytest.raises(BadRecord, match=complaint):
        Template(source).render(messages=[])


def test_a_template_has_what_transformers_gives_it_but_for_the_day(parents):
    source = (
        "{% macro m() %}[{{ caller() }}]{% endmacro %}\n"
        "  {% for turn in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n"
        "{% call m() %}{{ turn | tojson }}{% endcall %}{% filter upper | trim %} {{ 2 * 'a' }}{% endfilter %}"
        "{{ loop.length }} {{ '%d' % 2 ** 3 }} {{ turn | tojson(indent=1) }}{% endfor %}"
    )
    chat = [{"role": "user", "content": "<é> & 'a'"}] * 2
    expected = parents["llama"].reference.apply_chat_template(chat, chat_template=source, tokenize=False)
    assert Template(source).render(messages=chat) == expected
    assert Template("{{ strftime_now('%d %b %Y') }}").render() == "26 Jul 2024"
