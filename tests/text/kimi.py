"""A tokenizer class of Kimi's kind: Python around a tiktoken `Encoding`."""

from transformers import PythonBackend


class RankTokenizer(PythonBackend):
    """Names a token by its bytes, read as Latin-1."""

    def __init__(self, encoding):
        self.model = encoding
        self.names = {
            token.decode("latin-1"): encoding.encode_single_token(token)
            for token in [
                *encoding.token_byte_values(),
                *map(str.encode, encoding.special_tokens_set),
            ]
        }
        self.by_id = {token_id: name for name, token_id in self.names.items()}
        super().__init__(bos_token="[BOS]", eos_token="[EOS]")
        self.add_tokens(["<|tool_call_begin|>"])

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.names)

    def _tokenize(self, text, **_):
        return [self.by_id[token_id] for token_id in self.model.encode_ordinary(text)]

    def _convert_token_to_id(self, token):
        return self.names.get(token)

    def _convert_id_to_token(self, index):
        return self.by_id.get(index, "")

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")
