"""A SentencePiece model as a transformers tokenizer. A tokenizer.json needs no class of ours."""

from pathlib import Path
from typing import Any

import sentencepiece
from transformers import PreTrainedTokenizer

FILE_NAME = "tokenizer.model"


class HiveTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": FILE_NAME}  # noqa: RUF012 (transformers declares it)

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        self.pieces = sentencepiece.SentencePieceProcessor(model_file=vocab_file)
        super().__init__(**kwargs)

    @property
    def vocab_size(self) -> int:
        return self.pieces.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        return {self.pieces.id_to_piece(i): i for i in range(self.vocab_size)} | self.added_tokens_encoder

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.pieces.decode_pieces([token for token in tokens if token])

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        file = Path(save_directory, FILE_NAME)
        file.write_bytes(self.pieces.serialized_model_proto())
        return (str(file),)

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token: str) -> int:
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.pieces.id_to_piece(index) if index < self.vocab_size else ""
