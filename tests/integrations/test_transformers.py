"""Exports in the hands of transformers' users, against preprocessing, the plain model and `Generator`."""

import base64
import json
import os
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, GenerationConfig, pipeline

from hive_mega import Generator, HiveModel, UserError, run_training
from hive_mega.checkpoint.export import export_model
from hive_mega.checkpoint.pretrained import open_pretrained
from hive_mega.config import DataConfig
from hive_mega.data.corpus import Corpus
from hive_mega.data.preprocess.passes import preprocess
from tests.support.exports import Export, make_parent, turn
from tests.support.ranks import run_ranks
from tests.support.world import read_metrics

pytestmark = pytest.mark.usefixtures("one_thread")
SHORT = {"depth": 2, "max_new_tokens": 4}
TRANSFORMERS_4 = ("transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2")
MORE_KINDS = ("release-0.1.0", "release-0.4.0", "qwen", "metaspace", "base", "internvl", "lora")


@pytest.fixture(scope="module")
def exports(world, tmp_path_factory):
    made = {}
    return lambda kind: (
        made.get(kind) or made.setdefault(kind, Export(tmp_path_factory.mktemp("e"), kind, world))
    )


@pytest.fixture(
    params=[
        "huginn",
        "smolvlm",
        "llama",
        *(pytest.param(kind, marks=pytest.mark.long) for kind in MORE_KINDS),
    ]
)
def export(request, exports):
    return exports(request.param)


@pytest.fixture
def huginn(exports):
    return exports("huginn")


def unpadded(batch, name="input_ids"):
    return [row[mask.bool()].tolist() for row, mask in zip(batch[name], batch["attention_mask"], strict=True)]


def assert_same(batch, other):
    assert unpadded(batch) == unpadded(other)
    assert batch["pixel_values"].equal(other["pixel_values"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_ids_pixels_loss_and_gradients_are_trainings(export, side):
    batch = export.encode(export.dialogues, padding_side=side, return_assistant_tokens_mask=True)
    samples = export.training_samples
    assert unpadded(batch) == [each.input_ids.tolist() for each in samples]
    assert unpadded(batch, "assistant_masks") == [each.supervised.tolist() for each in samples]
    assert batch["pixel_values"].flatten().tolist() == [x for each in samples for x in each.tiles.flatten()]
    assert not batch["attention_mask"][:, 0 if side == "left" else -1].all()

    labels = batch["input_ids"].where(batch.pop("assistant_masks").bool(), -100)
    states, total = export.plain.draw_state(labels.shape), sum(each.supervised.sum() for each in samples)
    loss, expected = export.model(**batch, labels=labels, depth=3, initial_state=states).loss, 0
    for sample, state in zip(samples, states, strict=True):
        ids, scored = torch.tensor(sample.input_ids).long(), sample.supervised[1:]
        logits = export.plain(ids[None], 3, state[None, : len(ids)], torch.tensor(sample.tiles)).logits[0]
        expected += F.cross_entropy(logits[:-1][scored], ids[1:][scored], reduction="sum") / total
    torch.testing.assert_close(loss, expected)
    gradients = [
        torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)
        for value, model in ((loss, export.model), (expected, export.plain))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    in_a_step = export.model(
        **batch, labels=labels, depth=3, initial_state=states, num_items_in_batch=2 * total
    )
    torch.testing.assert_close(in_a_step.loss, loss / 2)


def test_every_way_in_applies_the_template_once(export):
    pairs = zip(export.questions, export.their_images, strict=True)
    prompts = [export.generator.encode(*pair).input_ids.tolist() for pair in pairs]
    expected = export.encode(export.chats, add_generation_prompt=True)
    assert unpadded(expected) == prompts
    assert_same(export.processor(text=export.questions, images=export.their_images), expected)
    flat = [Image.open(path) for row in export.their_images for path in row]
    bare = [
        [{**each, "content": [{"type": "image"} if "path" in part else part for part in each["content"]]}]
        for [each] in export.chats
    ]
    assert_same(export.encode(bare, add_generation_prompt=True, images=flat), expected)
    for templater in (export.processor, export.tokenizer):
        texts = templater.apply_chat_template(bare, tokenize=False, add_generation_prompt=True)
        assert_same(export.processor(text=texts, images=flat), expected)
        assert_same(export.processor(text=texts, images=export.their_images), expected)
        assert unpadded(export.processor(text=texts[0], images=flat[:1])) == prompts[:1]


def test_a_spelled_special_token_stays_text(export):
    chat, end_turn = (
        [{"role": "user", "content": export.spelled}],
        export.generator.tokenizer.special.end_turn,
    )
    expected = export.generator.encode(export.spelled).input_ids.tolist()
    assert expected.count(end_turn) == export.generator.encode("red").input_ids.tolist().count(end_turn)
    for tokenizer in (export.tokenizer, pickle.loads(pickle.dumps(export.processor)).tokenizer):
        encode = partial(tokenizer.apply_chat_template, chat, add_generation_prompt=True)
        assert encode(return_dict=True)["input_ids"] == expected
        assert tokenizer(encode(tokenize=False), add_special_tokens=False)["input_ids"] == expected
        assert tokenizer.encode(encode(tokenize=False), add_special_tokens=False) == expected
        assert export.spelled in tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pipelines_answer_as_the_generator_does(export, side):
    expected = export.answers(**SHORT)
    answer = pipeline("image-text-to-text", str(export.folder), batch_size=3)
    answer.tokenizer.padding_side = side
    options = {"generate_kwargs": dict(SHORT), "return_full_text": False}
    found = answer(text=export.chats, **options)
    assert [each["generated_text"].strip() for [each] in found] == [each.text.strip() for each in expected]
    if export.sees:
        opened = [[Image.open(export.images[0])], []]
        found = answer(images=opened, text=export.questions[:2], **options)
        assert [each["generated_text"].strip() for each in found] == [
            each.text.strip() for each in expected[:2]
        ]

    chat = pipeline("text-generation", str(export.folder), batch_size=2)
    chat.tokenizer.padding_side = side
    chats = [[{"role": "user", "content": question}] for question in export.questions[1::2]]
    found = chat(chats, do_sample=False, return_tensors=True, **SHORT)
    for [each], own in zip(found, expected[1::2], strict=True):
        assert each["generated_token_ids"][-len(own.tokens) :] == own.tokens


def test_plain_text_starts_as_a_document_and_an_answer_can_be_continued(export):
    own = export.generator.tokenizer
    assert export.tokenizer("the red")["input_ids"] == [own.first_id] * (
        own.first_id is not None
    ) + own.encode("the red")
    [found] = pipeline("text-generation", str(export.folder))("the red", **SHORT)
    assert found["generated_text"].startswith("the red")
    begun = export.encode([*export.chats[0], turn("assistant", "blue")], continue_final_message=True)
    whole = export.generator.encode(export.questions[0], export.their_images[0], reply="blue")
    [ids], decode = unpadded(begun), export.tokenizer.decode
    assert decode(ids) == decode(whole.input_ids[:-1].tolist()).rstrip()


def test_a_folder_saved_again_opens_whole(export, tmp_path):
    processor = AutoProcessor.from_pretrained(export.folder, padding_side="right")
    export.model.save_pretrained(tmp_path / "model", max_shard_size="200KB")
    assert open_pretrained(tmp_path / "model").max_tiles == export.generator.encoding.max_tiles
    processor.save_pretrained(tmp_path / "processor")
    processor.save_pretrained(tmp_path / "model")
    export_model(tmp_path / "model", tmp_path / "again")

    inputs = export.encode(export.chats, add_generation_prompt=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "processor").padding_side == "right"
    for name in ("processor", "model", "again"):
        assert_same(
            AutoProcessor.from_pretrained(tmp_path / name)(export.their_images, export.questions), inputs
        )
    for name in ("model", "again"):
        torch.testing.assert_close(
            HiveModel.from_pretrained(tmp_path / name).state_dict(), export.plain.state_dict(), rtol=0, atol=0
        )
        model, generator = (
            AutoModelForCausalLM.from_pretrained(tmp_path / name),
            Generator.from_pretrained(tmp_path / name),
        )
        assert model.generate(**inputs, **SHORT).equal(export.model.generate(**inputs, **SHORT))
        assert model.generation_config.eos_token_id == [*export.generator.tokenizer.stop_ids]
        assert generator.tokenizer.fingerprint == export.generator.tokenizer.fingerprint
        assert generator.encoding == export.generator.encoding


def test_an_image_may_come_in_any_form(huginn):
    path = huginn.images[1]
    coded, expected = base64.b64encode(path.read_bytes()).decode(), huginn.encode([turn("user", path, "red")])
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=path.parent)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        for part in (
            {"url": f"http://127.0.0.1:{server.server_port}/{path.name}"},
            {"image": Image.open(path)},
            {"image": path},
            {"base64": coded},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{coded}"}},
        ):
            content = [{"type": "image"} | part, {"type": "text", "text": "red"}]
            assert_same(huginn.encode([{"role": "user", "content": content}]), expected)
    pixels = np.array(Image.open(huginn.images[0]))
    for image in (pixels, torch.tensor(pixels).permute(2, 0, 1)):
        assert_same(huginn.processor(image, "red"), huginn.processor(huginn.images[0], "red"))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    theirs = make_parent(folder / "parent", "llama")
    export_model(folder / "parent", folder / "export")
    return folder, theirs, AutoModelForCausalLM.from_pretrained(folder / "export")


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 14},
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"suppress_tokens": [*range(600)]},
        {"bad_words_ids": [[token] for token in range(9, 600)], "eos_token_id": 2},
        {"eos_token_id": [*range(600)]},
        {"eos_token_id": [*range(600)], "min_new_tokens": 3},
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
        {"stopping_criteria": [lambda ids, scores: torch.tensor([ids.shape[1] > 10])]},
        {"generation_config": GenerationConfig(max_new_tokens=3, repetition_penalty=0.3, pad_token_id=0)},
    ],
    ids=" ".join,
)
def test_options_do_what_they_do_in_the_parent(parent, options):
    _, theirs, ours = parent
    ids, eight = torch.arange(20, 28)[None], {"max_new_tokens": 8}
    options = options if options.keys() & {"max_length", "generation_config"} else eight | options
    expected = theirs.generate(ids, **options)
    assert ours.generate(ids, depth=2, **options).tolist() == expected.tolist()
    assert not expected.equal(ours.generate(ids, **eight))


def test_an_exported_parent_has_its_own_ids_and_scores(parent):
    folder, theirs, ours = parent
    chats = [[{"role": "user", "content": text}] for text in ("red", "the circle is left")]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(folder / "export").apply_chat_template(chats, **options)
    alone = AutoTokenizer.from_pretrained(folder / "parent").apply_chat_template(chats[1], **options)
    assert unpadded(inputs)[1:] == unpadded(alone)
    options = {
        "max_new_tokens": 3,
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
    }
    found = ours.generate(**inputs, **options)
    expected = theirs.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
    torch.testing.assert_close(
        (found.scores, found.logits), (expected.scores, expected.logits), rtol=0, atol=1e-4
    )


def test_sampling_and_stop_strings_are_the_generators(huginn):
    inputs, settings = huginn.processor(huginn.images[0], "the circle is"), {"depth": 2, "max_new_tokens": 12}
    ask, width = (
        partial(huginn.generator.ask, "the circle is", huginn.images[:1], **settings),
        inputs["input_ids"].shape[1],
    )
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    first, second = huginn.model.generate(
        **inputs, **settings, **sampling, do_sample=True, num_return_sequences=2
    )[:, width:].tolist()
    assert first == ask(**sampling).tokens != second
    stop = huginn.generator.tokenizer.decode(ask().tokens[2:4])
    stopped = huginn.model.generate(**inputs, **settings, stop_strings=stop, tokenizer=huginn.tokenizer)
    assert stopped[0, width:].tolist() == ask(stop=(stop,)).tokens != ask().tokens


def test_what_would_have_no_effect_is_refused_by_name(huginn):
    processor, tokenizer, [chat, *_] = huginn.processor, huginn.tokenizer, huginn.chats
    inputs = processor(huginn.their_images, huginn.questions)
    generate, forward = partial(huginn.model.generate, **inputs), partial(huginn.model, **inputs)
    for call, name, value in [
        (generate, "num_beams", 2),
        (generate, "min_p", 0.1),
        (generate, "max_new_token", 0),
        (generate, "use_cache", False),
        (generate, "temperature", 0.5),
        (generate, "num_return_sequences", 2),
        (generate, "stop_strings", "red"),
        (generate, "streamer", print),
        (generate, "max_length", 5),
        (generate, "pixel_values", None),
        (forward, "pixel_values", None),
        (forward, "labels", inputs["input_ids"][:, 1:]),
        (processor, "text", chat),
        (partial(processor.apply_chat_template, chat), "return_tensors", "pt"),
        (partial(tokenizer.apply_chat_template, chat, tokenize=False), "max_length", 5),
        (forward, "pixel_values", inputs["pixel_values"].float()),
        (forward, "output_hidden_states", True),
        (partial(processor, text="red"), "do_resize", False),
        (partial(processor, huginn.images, "red", truncation=True), "max_length", 12),
        (partial(processor.apply_chat_template, chat), "do_sample", True),
        (partial(processor.apply_chat_template, chat), "chat_template", "{{ messages }}"),
        (partial(tokenizer.apply_chat_template, chat), "tools", [{"name": "search"}]),
        (partial(AutoProcessor.from_pretrained, huginn.folder), "do_image_splitting", False),
    ]:
        with pytest.raises(UserError, match=name):
            call(**{name: value})
    with pytest.raises(UserError, match="num_beams"):
        generate(generation_config=GenerationConfig(num_beams=2))
    with pytest.raises(UserError, match="cannot grow"):
        tokenizer.add_tokens(["<new>"])
    with pytest.raises(UserError, match="give the text and its images to the processor"):
        pipeline("text-generation", huginn.model, tokenizer=tokenizer)(chat)


def test_autocast_trains_the_same_weights_and_changes_no_answer(export):
    batch, model = export.encode(export.dialogues[0]), export.model
    state = export.plain.draw_state(batch["input_ids"].shape)
    forward = partial(model, **batch, labels=batch["input_ids"], depth=3, grad_window=2, initial_state=state)
    with torch.autocast("cpu", torch.bfloat16):
        loss, answer = forward().loss, model.generate(**batch, **SHORT)
    losses = loss, forward().loss
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)
    found, expected = (torch.autograd.grad(each, [*model.parameters()], allow_unused=True) for each in losses)
    assert [each is None for each in found] == [each is None for each in expected]
    assert answer.equal(model.generate(**batch, **SHORT))


def test_the_configs_depth_is_the_default_and_is_saved_in_one_place(huginn, tmp_path):
    inputs = huginn.processor(huginn.images[0], "red")
    state = huginn.plain.draw_state(inputs["input_ids"].shape)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}

    def logits(model, **depth):
        return model(**inputs, initial_state=state, **depth).logits, model.generate(
            **inputs, **options, **depth
        ).logits

    for model in (
        AutoModelForCausalLM.from_pretrained(huginn.folder, depth=2),
        type(huginn.model).from_pretrained(huginn.folder, depth=2),
        pipeline("text-generation", str(huginn.folder), model_kwargs={"depth": 2}).model,
    ):
        torch.testing.assert_close(logits(model), logits(huginn.model, depth=2))
        model.config.depth = 3
        torch.testing.assert_close(logits(model), logits(huginn.model, depth=3))
        torch.testing.assert_close(logits(model, depth=1), logits(huginn.model, depth=1))
        model.save_pretrained(tmp_path)
        assert HiveModel.from_pretrained(tmp_path).config.depth == 3
        assert sum(file.read_text().count('"depth"') for file in tmp_path.glob("*config.json")) == 1
    stray = {"depth": 5} | json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stray))
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.depth == 3
    for depth in (0, 2.5, "deep"):
        with pytest.raises(UserError, match="depth"):
            AutoModelForCausalLM.from_pretrained(huginn.folder, depth=depth)


def test_training_at_depth_1_warns_once(exports, monkeypatch):
    warnings, ids = [], torch.arange(20, 28)[None]
    monkeypatch.setattr("hive_mega.integrations.transformers.model.log.warning", warnings.append)
    model = AutoModelForCausalLM.from_pretrained(exports("llama").folder)
    model(ids)
    model(ids, labels=ids, depth=2)
    with torch.no_grad():
        model(ids, labels=ids)
    assert not warnings
    for _ in range(2):
        model(ids, labels=ids)
    [warning] = warnings
    assert "depth 1" in warning


def test_labels_that_are_not_scored_must_not_be_counted(export):
    batch = export.encode(export.dialogues[:2], return_assistant_tokens_mask=True)
    ids, masks = batch["input_ids"], batch.pop("assistant_masks")
    forward = partial(export.model, **batch, depth=2, initial_state=export.plain.draw_state(ids.shape))
    real = ids.where(batch["attention_mask"] == 1, -100)
    words, answers = real.where(ids != export.processor.image_token_id, -100), ids.where(masks == 1, -100)
    assert forward(labels=ids).loss == forward(labels=words).loss
    expected = forward(labels=ids, assistant_masks=masks).loss
    assert forward(labels=answers, assistant_masks=masks, num_items_in_batch=masks.sum()).loss == expected
    refused = {"assistant_masks": {"labels": words, "assistant_masks": masks}, "padding": {"labels": ids}}
    for cause, given in (refused | ({"image tokens": {"labels": real}} if export.sees else {})).items():
        with pytest.raises(UserError, match=f"{cause} .* num_items_in_batch"):
            forward(**given, num_items_in_batch=9)


def test_untidy_rows_get_preprocessings_ids_and_masks(export, tmp_path):
    image, cat = export.their_images[0], turn("assistant", "A cat.")
    chats = [
        [turn("user", "What?\n"), cat],
        [{"role": "user", "content": " Who?"}, {"role": "assistant", "content": "A cat.\n"}],
        [turn("user", *image, "Be brief. ", "What?"), turn("assistant", "A", "cat.")],
        [turn("user", "Where?", *image), cat],
        [turn("user", "Which tag?"), turn("assistant", "The <image> tag.")],
        [turn("user", "One?"), cat | {"weight": 0}, turn("user", "Two?"), cat],
        *[[turn("user", *image, "Is <image> red?"), cat]] * export.sees,
    ]
    rows = export.scratch / "untidy.jsonl"  # Beside the images.
    rows.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    encoding = export.generator.encoding
    encoding = encoding if export.sees else replace(encoding, tile_size=16, tokens_per_tile=1)
    preprocess([rows], tmp_path / "data", encoding, workers=1, tokenizer=str(export.folder))
    corpus = Corpus(str(tmp_path / "data"), DataConfig())
    samples = map(corpus.__getitem__, range(len(corpus)))
    encode = partial(export.encode, return_assistant_tokens_mask=True)
    batch = encode(chats)
    assert sorted(zip(unpadded(batch), unpadded(batch, "assistant_masks"), strict=True)) == sorted(
        (each.input_ids.tolist(), each.supervised.tolist()) for each in samples
    )
    if export.sees:
        assert_same(encode([turn("user", "Is <image> red?"), cat], images=image), encode(chats[-1]))
    with pytest.raises(UserError, match=r"<image> .* 1 places for 0 images"):
        encode([turn("user", "the <image> tag"), cat])


def test_masks_refuse_by_name_what_only_the_template_would_see(exports):
    encode = partial(exports("llama").encode, return_assistant_tokens_mask=True)
    chat = [turn("user", "What?"), turn("assistant", "A cat.")]
    assert_same(encode([chat[0] | {"id": 1}, chat[1]]), encode(chat))
    with pytest.raises(UserError, match="no bos_token"):
        encode(chat, bos_token="Hello")


def test_a_text_model_refuses_an_image(exports):
    export = exports("llama")
    chat, answer = [turn("user", export.images[0], "What?")], pipeline("text-generation", str(export.folder))
    past = torch.tensor([[20, export.plain.config.backbone.vocab_rows]])
    for call, given in [
        (answer, chat),
        (partial(export.tokenizer.apply_chat_template, tokenize=False), chat),
        (export.processor.apply_chat_template, chat),
        (export.model, past),
        (export.model.generate, past),
    ]:
        with pytest.raises(UserError, match="no vision encoder"):
            call(given)


def test_the_image_token_marks_a_place_in_a_bare_question(export):
    processor, texts = export.processor, ["{0}\nWhat?", "Why?", "Is {0} like {0}?"]
    ours, theirs = ([text.format(mark) for text in texts] for mark in ("<image>", processor.image_token))
    if export.sees:
        images = [export.images[0], *export.images]
        assert_same(processor(images, theirs), processor(images, ours))
    with pytest.raises(UserError, match="1 placeholders, 0 images"):
        processor(text=theirs[0])


def test_the_input_embeddings_can_be_called_and_hooked(export):
    model, ids = export.model, torch.arange(20, 28)[None]
    embeddings, state = model.get_input_embeddings(), export.plain.draw_state(ids.shape)
    assert embeddings(ids).equal(export.plain.vocabulary.weight[ids])
    with embeddings.register_forward_hook(lambda module, _, output: module.weight[ids + 1]):
        logits = model(ids, depth=2, initial_state=state).logits
    assert logits.equal(model(ids + 1, depth=2, initial_state=state).logits)
    assert model.config.vocab_size == logits.shape[-1]
    with pytest.raises(UserError, match="vocab_size"):
        model.config.vocab_size += 1


def test_truncation_and_a_fixed_width(huginn):
    whole = unpadded(huginn.processor(text=huginn.questions))
    batch = huginn.processor(
        text=huginn.questions, padding="max_length", truncation=True, max_length=len(whole[3]) + 1
    )
    assert unpadded(batch) == [ids[: len(whole[3]) + 1] for ids in whole] != whole


def test_a_looped_llamas_backbone_is_an_export_without_vision(exports, tmp_path):
    whole = exports("smolvlm")
    export_model(whole.folder, tmp_path / "backbone", backbone_only=True)
    ids, model = torch.arange(20, 28)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "backbone")
    assert model(ids, depth=2).logits.equal(whole.model(ids, depth=2).logits)
    with pytest.raises(UserError, match="no vision encoder"):
        AutoProcessor.from_pretrained(tmp_path / "backbone")(whole.images, "red")
    assert "pipeline_tag: text-generation" in (tmp_path / "backbone" / "README.md").read_text()


@pytest.mark.long
def test_a_text_parents_run_is_merged_and_its_image_token_needs_no_logit(exports):
    export = exports("lora")
    batch, image = export.encode(export.dialogues[0]), export.processor.image_token_id
    ids, run = batch["input_ids"], HiveModel.from_pretrained(export.source)
    output = export.model(**batch, labels=ids, depth=2)
    assert output.logits.equal(run(ids, 2, tiles=batch["pixel_values"]).logits)
    assert output.logits.shape[-1] == image
    assert output.loss == export.model(**batch, labels=ids.where(ids != image, -100), depth=2).loss
    answer = export.model.generate(**batch, repetition_penalty=1e6, no_repeat_ngram_size=1, **SHORT)
    assert {*answer[0, ids.shape[1] :].tolist()}.isdisjoint(ids[0].tolist())


def test_the_model_cards_example_gives_the_generators_answer(exports, capsys):
    for export, question in ((exports("smolvlm"), "What is this?"), (exports("llama"), "What is a loop?")):
        example = (export.folder / "README.md").read_text().split("```")[1].removeprefix("python")
        exec(
            example.replace("photo.jpg", str(export.images[0])).replace("=64", "=4"),
            {"FOLDER": str(export.folder)},
        )
        answer = export.generator.ask(question, export.their_images[0], max_new_tokens=4)
        assert capsys.readouterr().out.strip() == answer.text.strip()


@pytest.mark.long
@pytest.mark.parametrize(
    "first",
    [
        "hive_mega",
        "hive_mega.integrations.transformers.processor",
        "transformers.models.auto.processing_auto",
    ],
)
def test_a_new_process_opens_a_lone_processor(exports, tmp_path, first):
    exports("smolvlm").processor.save_pretrained(tmp_path)
    program = f"""import {first}, hive_mega
from transformers import AutoProcessor, AutoTokenizer
print(*(type(auto.from_pretrained({str(tmp_path)!r})).__name__ for auto in (AutoTokenizer, AutoProcessor)))"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.stdout == "HiveFastTokenizer HiveProcessor\n", finished.stderr


@pytest.mark.long
def test_transformers_trainer_trains_the_loop_with_our_loss_and_gradient(exports, tmp_path, monkeypatch):
    from transformers import Trainer, TrainingArguments  # They take seconds to import.

    export = exports("smolvlm")
    samples = export.training_samples

    def collate(rows):
        batch = export.encode(rows, return_assistant_tokens_mask=True)
        return {**batch, "labels": batch["input_ids"].where(batch.pop("assistant_masks") == 1, -100)}

    def step(model, **options):
        """On all rows, in two micro-batches."""
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 leaves its last one there.
        arguments = TrainingArguments(
            str(tmp_path / "trainer"),
            max_steps=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.05,
            logging_steps=1,
            remove_unused_columns=False,
            report_to=[],
            use_cpu=True,
            **options,
        )
        trainer = Trainer(model, arguments, collate, export.dialogues, processing_class=export.processor)
        trainer.train()
        return trainer

    parent = AutoModelForCausalLM.from_pretrained(export.folder, depth=3)
    step(parent, bf16=True).save_model(str(tmp_path / "tuned"))
    assert HiveModel.from_pretrained(tmp_path / "tuned").adapter_state.proj.weight.any()
    settings = {
        "model.init": tmp_path / "tuned",
        "data.train": export.scratch / "training",
        "run.dir": tmp_path / "run",
        "train.steps": 1,
        "train.global_batch": len(samples),
        "depth.fixed": 3,
    }
    run_ranks(1, run_training, "tiny", 3, settings)
    [metrics] = read_metrics(tmp_path / "run")
    logged = step(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")).state.log_history[0]
    for name in ("loss", "grad_norm"):
        assert logged[name] == pytest.approx(metrics[name], rel=1e-4)


@pytest.mark.long
def test_the_real_smolvlm_reads_as_its_own_processor_and_answers_as_the_generator(real_data, tmp_path):
    name, photo = "HuggingFaceTB/SmolVLM-256M-Instruct", sorted(real_data.rglob("*.jpg"))[0]
    export_model(name, folder := tmp_path / "export", torch.bfloat16)
    ours, theirs = AutoProcessor.from_pretrained(folder), AutoProcessor.from_pretrained(name)
    chat = [turn("system", "Be brief."), turn("user", photo, "Describe the image.")]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    expected = theirs.apply_chat_template(chat, **options)["input_ids"]
    assert ours.apply_chat_template(chat, **options)["input_ids"].equal(expected)
    text = theirs.apply_chat_template(chat, add_generation_prompt=True)
    assert ours(text=text, images=[photo])["input_ids"].equal(expected)

    AutoProcessor.from_pretrained(folder, max_tiles=1).save_pretrained(folder)
    answer = pipeline("image-text-to-text", str(folder), dtype=torch.float32)
    [found] = answer(text=chat[1:], max_new_tokens=6, return_full_text=False)
    own = Generator.from_pretrained(name, max_tiles=1).ask("Describe the image.", [photo], max_new_tokens=6)
    assert found["generated_text"].strip() == own.text.strip() != ""


@pytest.mark.long
def test_all_this_holds_on_transformers_4(request):
    """It is installed apart, with the older hub client and tokenizers that it needs."""
    folder = request.config.cache.mkdir(f"transformers-4-{sys.implementation.cache_tag}")
    if not (folder / "transformers").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, *TRANSFORMERS_4], check=True)
    root = Path(__file__).parents[2]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(root)]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The newer hub client announces one that the older lacks.
    }
    program = (
        "import pytest, sys, transformers; assert transformers.__version__ < '5'; sys.exit(pytest.main())"
    )
    chosen = ["-m", "", "-k", "not transformers_4 and not real_smolvlm", __file__]
    finished = subprocess.run(
        [sys.executable, "-c", program, "-q", *chosen, root / "tests/checkpoint/test_export.py"],
        cwd=root,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-5000:] + finished.stderr[-2000:]
