"""A model's tokenizer, its chat template, and the tokens that end an answer."""

import datetime
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from jmoe.checkpoints.settings import CheckpointError, Settings, refuse_lfs_pointer
from jmoe.checkpoints.source import Folder, open_source


def load_tokenizer(model: str | os.PathLike[str], *, revision: str | None = None) -> "Tokenizer":
    """The tokenizer of a folder or of a model on the Hugging Face Hub, from its tokenizer.json."""
    return Tokenizer(open_source(model, revision, headers_only=False))


class Tokenizer:
    """Text to token ids and back. Made by `load_tokenizer`.

    Attributes:
        stop: The ids that end an answer.
    """

    def __init__(self, source: Folder) -> None:
        import tokenizers  # Most commands do not need it.

        path = source.find("tokenizer.json")
        if path is None:
            raise CheckpointError(
                f"{source.missing('tokenizer.json')}; jmoe reads no other kind of tokenizer"
            )
        refuse_lfs_pointer(path, data := path.read_bytes())
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing more specific.
            raise CheckpointError(f"{path} is no tokenizer: {error}") from None
        self._tokenizer.no_truncation()  # Both are left in the file by whoever last used it.
        self._tokenizer.no_padding()

        config = _settings(source, "tokenizer_config.json")
        named = _settings(source, "special_tokens_map.json").values | config.values
        spelled = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token")
        }
        self._special = {name: text for name, text in spelled.items() if isinstance(text, str)}
        self._source, self._template = source, _template(source, config)
        ends = {self._tokenizer.token_to_id(self._special.get("eos_token", ""))}
        for file in ("generation_config.json", "config.json"):
            if found := _end_ids(_settings(source, file)):
                ends.update(found)
                break
        self.stop = frozenset(id for id in ends if id is not None)

    @property
    def has_chat_template(self) -> bool:
        """Whether the model has a chat template, which `encode_chat` needs."""
        return self._template is not None

    def encode(self, text: str) -> list[int]:
        """Plain text, with any token that the model expects at its start."""
        return self._tokenizer.encode(_valid(text)).ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Messages, each with a `role` and a `content`, up to where the model's answer starts."""
        if self._template is None:
            raise ValueError(f"{self._source.name} has no chat template, and so no roles")
        try:
            text = _render(self._template, messages=messages, **self._special)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template of {self._source.name} failed: {error}") from None
        return self._tokenizer.encode(_valid(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""
        return self._tokenizer.decode([int(id) for id in ids])

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Text as the ids arrive, in whole characters. `after` is a prompt that they continue."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream([int(id) for id in after], skip_special_tokens=True)
        return filter(None, (stream.step(self._tokenizer, int(id)) for id in ids))


def _settings(source: Folder, file: str) -> Settings:
    path = source.find(file)
    return Settings.read(path) if path else Settings({}, file)


def _end_ids(config: Settings) -> list[int]:
    value = config.values.get("eos_token_id")
    return [value] if type(value) is int else config.list_of("eos_token_id", int)


def _template(source: Folder, config: Settings) -> str | None:
    """A file of its own, or else in the config: alone, or in a list of named ones."""
    if path := source.find("chat_template.jinja"):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} is not text in UTF-8: {error.reason}") from None
    if isinstance(template := config.values.get("chat_template"), str):
        return template
    named = config.list_of("chat_template", dict)
    return next((one.get("template") for one in named if one.get("name") == "default"), None)


def _render(template: str, **variables: Any) -> str:
    """With the settings and helpers that transformers gives a template, which may be anyone's."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks an answer for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, Generation]
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    sandbox.globals.update(raise_exception=refuse, strftime_now=datetime.datetime.now().strftime)
    return sandbox.from_string(template).render(
        add_generation_prompt=True, tools=None, documents=None, **variables
    )


def _valid(text: str) -> str:
    """Python keeps the bytes of a command line that is not UTF-8 as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: {error.reason}") from None
    return text
