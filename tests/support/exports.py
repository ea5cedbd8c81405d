"""An export of each family, opened by transformers, with chats to ask it."""

import json
import shutil
import tarfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from hive_mega import Generator, HiveModel, cli
from hive_mega.checkpoint.export import export_model
from hive_mega.config import DataConfig
from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.preprocess.passes import preprocess
from tests.support.parents import text_parent
from tests.support.ranks import run_ranks
from tests.support.tokenizers import save_tokenizer
from tests.support.vlm_parents import vlm_parent

TEXT_PARENTS = {"llama": "llama", "metaspace": "llama", "base": "llama", "qwen": "qwen3"}
VLM_PARENTS = {"smolvlm": "idefics3", "internvl": "internvl"}


def make_parent(folder, kind):
    """Returns it as transformers opens it."""
    if kind in TEXT_PARENTS:
        model = text_parent(folder, TEXT_PARENTS[kind])
    else:
        model = vlm_parent(folder, VLM_PARENTS[kind])
    save_tokenizer(folder, kind)
    return model


def train_parent(run, world):
    """A Llama that gains an encoder, by LoRA. Like a real one, it has no row to spare for the image token."""
    parent, data = run.with_name("parent"), run.with_name("data")
    parent.mkdir()
    text_parent(parent, vocab_size=len(save_tokenizer(parent, "llama")), max_position_embeddings=4096)
    shared = ["--recipe=tiny", "--stage=3", f"model.init={parent}", "model.vision.tile_size=32"]
    cli.main(["preprocess", *shared, f"--input={world.folder / 'conversations.json'}", f"--output={data}"])
    settings = ["train.steps=2", "train.global_batch=4", "train.lora_rank=2"]
    run_ranks(1, cli.main, ["train", *shared, f"data.train={data}", f"run.dir={run}", *settings])


def turn(role, *parts):
    """A part is a text, or an image's path."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "path": str(part)}
        for part in parts
    ]
    return {"role": role, "content": content}


class Export:
    def __init__(self, folder, kind, world):
        self.scratch, self.folder, self.source = folder, folder / "export", folder / "source"
        if kind.startswith("release-"):
            with tarfile.open(Path(__file__).parents[1] / "reference" / f"{kind}.tar.gz") as archive:
                archive.extractall(folder, filter="data")
        else:
            if kind == "huginn":
                shutil.copytree(world.init, self.source)
            elif kind == "lora":
                train_parent(self.source, world)
            else:
                make_parent(self.source, kind)
            export_model(self.source, self.folder)
        self.model = AutoModelForImageTextToText.from_pretrained(self.folder)
        self.processor = AutoProcessor.from_pretrained(self.folder)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.generator = Generator.from_pretrained(self.folder, device="cpu")
        self.plain = HiveModel.from_pretrained(self.folder)
        self.sees = self.plain.config.vision is not None

        random = np.random.default_rng(0)
        self.images = [folder / "wide.png", folder / "translucent.png"]
        for path, shape in zip(self.images, [(30, 70, 3), (40, 33, 4)], strict=True):
            Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(path)
        own = Tokenizer.load(self.folder)
        self.spelled = f"is {own.spellings[own.special.end_turn]} the red square"
        self.questions = ["the circle is", self.spelled, "one né two", "left"]
        self.their_images = [self.images[:1], [], self.images, []] if self.sees else [[]] * 4

    @property
    def chats(self):
        """Rows with one, no and two images; one spells a special token."""
        pairs = zip(self.their_images, self.questions, strict=True)
        return [[turn("user", *images, question)] for images, question in pairs]

    @property
    def dialogues(self):
        answered = [[*chat, turn("assistant", "red " * row + "blue")] for row, chat in enumerate(self.chats)]
        answered[0] += [turn("user", "and the", *self.their_images[0], "square"), turn("assistant", "green")]
        return answered

    @cached_property
    def training_samples(self):
        """Of `dialogues`, in their order."""
        rows = [json.dumps({"messages": messages}) for messages in self.dialogues]
        (self.scratch / "rows.jsonl").write_text("\n".join(rows))
        encoding = self.generator.encoding
        encoding = encoding if self.sees else replace(encoding, tile_size=16, tokens_per_tile=1)
        output = self.scratch / "training"
        preprocess([self.scratch / "rows.jsonl"], output, encoding, workers=1, tokenizer=str(self.folder))
        corpus = Corpus(str(output), DataConfig())
        samples = [corpus[index] for index in range(len(corpus))]
        decode = corpus.tokenizer.decode
        return [next(each for each in samples if words in decode(each.input_ids)) for words in self.questions]

    def answers(self, **settings):
        pairs = zip(self.questions, self.their_images, strict=True)
        return [self.generator.ask(question, images, **settings) for question, images in pairs]

    def encode(self, chats, **options):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"} | options
        return self.processor.apply_chat_template(chats, **options)
