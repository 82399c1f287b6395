"""Tokenizers and chat templates, in each way that a model's folder holds them."""

import codecs

import pytest
from model_support import MESSAGES, MODELS, edit_json, edited, expected

from jmoe.models import load_tokenizer

PROMPT = expected("granitemoe")["prompt"].tolist()


@pytest.fixture
def folder(tmp_path):
    return edited(tmp_path, "granitemoe")


def test_a_chat_is_encoded_as_transformers_does():
    assert load_tokenizer(MODELS / "granitemoe").encode_chat(MESSAGES) == PROMPT


@pytest.mark.parametrize("named", [False, True])
def test_a_template_in_the_tokenizer_config(folder, named):
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    several = [{"name": "tools", "template": ""}, {"name": "default", "template": template}]
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=several if named else template,
        bos_token={"content": "<s>"},
    )
    assert load_tokenizer(folder).encode_chat(MESSAGES) == PROMPT


def test_files_saved_on_windows_give_the_same_prompt(folder):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(folder).encode_chat(MESSAGES) == PROMPT


def test_truncation_left_in_the_file_cuts_nothing(folder):
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=cut)
    assert load_tokenizer(folder).encode_chat(MESSAGES) == PROMPT


def test_a_stream_gives_whole_characters():
    tokenizer = load_tokenizer(MODELS / "granitemoe")
    ids = tokenizer.encode("é→a")
    assert (len(ids), ids[0]) == (7, 0)
    assert list(tokenizer.stream(ids)) == ["é", "→", "a"]
    assert list(tokenizer.stream(ids[3:], after=ids[:3])) == ["→", "a"]
    assert tokenizer.decode(ids) == "é→a"


def test_every_end_token_stops_an_answer(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    assert load_tokenizer(folder).stop == {1, 7, 8}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "no other kind of tokenizer"),
        ("tokenizer.json", b"{}", "is no tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("chat_template.jinja", None, "has no chat template"),
        ("chat_template.jinja", b"\xff\xfe{\x00", r"chat_template\.jinja is not text in UTF-8"),
        ("chat_template.jinja", b"{% if %}", "the chat template of .* failed"),
        ("chat_template.jinja", b"{{ raise_exception('no system role') }}", "no system role"),
        ("chat_template.jinja", b"{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_bad_file_is_named(folder, file, content, message):
    (folder / file).unlink()
    if content:
        (folder / file).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(folder).encode_chat(MESSAGES)
