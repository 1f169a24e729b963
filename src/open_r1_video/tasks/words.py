"""Text as tokens to compare. Signs and symbols count; case and punctuation do not."""

import functools
import re
import unicodedata

from open_r1_video.tasks.numerals import in_digits

_CJK = r"\u3040-\u30ff\u3400-\u9fff"
# A number, a Chinese or Japanese character, a word, or any other character but a hyphen inside a word.
_TOKEN = re.compile(rf"(?:(?<!\w)-)?(?:\d+(?:[.:]\d+)*|(?<!\w)\.\d+)|[{_CJK}]|[^\W\d_{_CJK}]+|(?<!\w)-|-(?!\w)|[^\s-]")
_MARKUP = re.compile(r"\*\*+|`|\\[()\[\]]|\\(?=[%#&$])|(?m:^ *[-*•] )|\A\*(?=.*\*\Z)|(?<=\w)\*\Z")
_ARTICLES = ("a", "an", "the")


def tokens(text: str) -> list[str]:
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-"))
    text = re.sub(r"\A\$([^$]+)\$\Z", r"\1", text)  # a formula, not dollars
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text).replace("&", " and ")
    return [token for token in _TOKEN.findall(text) if _counts(token)]


@functools.lru_cache(2**12)
def essential_tokens(text: str) -> tuple[str, ...]:
    """With numbers in digits, and without articles. The "a" of "plan a" or "a + b" is none."""
    found = tokens(in_digits(text))
    pairs = zip(found, [*found[1:], ""], strict=False)
    return tuple(token for token, after in pairs if not (token in _ARTICLES and is_word(after)))


def is_word(token: str) -> bool:
    return token[-1:].isalnum()


def _counts(token: str) -> bool:
    # S are symbols, and M the marks that some scripts write vowels with.
    return is_word(token) or token in "-#%@*/" or unicodedata.category(token[0])[0] in "SM"
