"""What the contenders are asked, and how a right answer starts."""

import dataclasses

from jmoe.models import Tokenizer

PROMPT_TOKENS = 512
#: Varied text, so that the prompt's tokens spread over the experts as those of a real one do.
_NOTES = """\
The ferry leaves the north pier at 7:40 and reaches the island after ninety minutes, unless fog \
keeps it in harbour. Bread rises more slowly in a cold kitchen, and tastes better for it. In \
Python, `sorted(words, key=len)` returns a new list, while `words.sort()` works in place. A \
triangle's angles add up to 180 degrees on a plane, but to more on a sphere. The committee \
postponed its vote on the budget, because two members had not read the auditor's report. Bees \
find their way by the sun, even when clouds hide it. Nous partirons demain matin, s'il ne pleut \
pas. Copper conducts better than iron, and costs about ten times as much. The violinist broke a \
string in the second movement, borrowed another instrument, and played on. Take one tablet twice \
a day with water. SELECT name, COUNT(*) FROM orders GROUP BY name; lists each customer once. \
"""


@dataclasses.dataclass(frozen=True)
class Question:
    """Token ids: those of a prompt, and the first of its answer."""

    prompt: list[int]
    answer: list[int]


def short_question(tokenizer: Tokenizer) -> Question:
    prompt = _chat(tokenizer, "What is the capital of France?")
    return Question(prompt, tokenizer.encode("The capital of France is Paris"))


def long_question(tokenizer: Tokenizer) -> Question:
    """`PROMPT_TOKENS` tokens. The answer is among the first, and the question comes last."""
    text = f"The key of the shed is under the purple bucket. {_NOTES * 3}"
    ending = "\n\nWhere is the key of the shed?"
    prompt = _chat(tokenizer, text + ending)
    kept = 24  # The question, and the template's tokens after it.
    answer = tokenizer.encode("The key of the shed is under the purple bucket")
    return Question(prompt[: PROMPT_TOKENS - kept] + prompt[-kept:], answer)


def _chat(tokenizer: Tokenizer, text: str) -> list[int]:
    system = {"role": "system", "content": "You are a helpful assistant."}
    return tokenizer.encode_chat([system, {"role": "user", "content": text}])
