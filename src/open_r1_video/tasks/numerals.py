"""Numbers in running text: digits, fractions, and English words."""

import re
from fractions import Fraction

NUMBER = re.compile(
    r"(?<![\w.])(-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e-?\d{1,2}\b)?|-?\.\d+)(?:/(\d+))?", re.A
)
_LONGEST = 60  # characters in a number

_UP_TO_19 = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_UP_TO_19.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_IDIOMS = {"once": "1 time", "twice": "2 times", "thrice": "3 times", "a dozen": "12", "half a dozen": "6"}

_DIGIT = "|".join(_UP_TO_19.split()[:10])
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{_DIGIT})\b)?|{'|'.join(_UP_TO_19.split())})\b"
_BELOW_1000 = rf"(?:(?:{_BELOW_100}|a) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
_LARGE = r"(?:thousand|million|billion)\b"
_WHOLE = (
    rf"(?:(?:{_BELOW_1000}|a) {_LARGE}(?:,? {_BELOW_1000} {_LARGE}){{0,2}}(?: (?:and )?{_BELOW_1000})?|{_BELOW_1000})"
)
_IN_WORDS = re.compile(rf"(?<![\w-])(?<!\bno )({_WHOLE})(?: point((?: (?:{_DIGIT})\b){{1,9}})|( and a half\b))?")
_SCALED = re.compile(rf"(?<![\w.,])(\d{{1,9}}(?:\.\d{{1,9}})?) ({'|'.join(_SCALES)})\b")
_IDIOM = re.compile(rf"\b(?:{'|'.join(_IDIOMS)})\b")


def value_of(match: re.Match[str]) -> Fraction | None:
    """Of a match of `NUMBER`."""
    top, under = match[1].replace(",", ""), match[2] or "1"
    return Fraction(top) / int(under) if len(top + under) < _LONGEST and int(under) else None


def tidy_digits(text: str) -> str:
    """Lower case, with one way to write a minus sign, a fraction, and "2 million"."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.casefold().replace("\u2044", "/"))
    text = re.sub(r"(?<![\w)])(?:[\u2212\u2013]|minus |negative )(?=\.?\d)", "-", text).replace("\u2212", "-")
    text = re.sub(r"-([$€£¥])(?=\d)", r"\1-", text)
    return _SCALED.sub(lambda match: f"{float(Fraction(match[1]) * _SCALES[match[2]]):.15g}", text)


def in_digits(text: str) -> str:
    """As `tidy_digits`, and "minus twenty-one" becomes "-21"."""
    if re.fullmatch(r"(?:none|nobody|no one)\W*", text := text.casefold()):
        return "0"
    text = _IDIOM.sub(lambda match: _IDIOMS[match[0]], text)
    return tidy_digits(_IN_WORDS.sub(_spelled_out, text))


def _spelled_out(match: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall("[a-z]+", match[1]):
        if word == "hundred":
            group = max(group, 1) * 100
        elif word in _SCALES:
            total, group = total + max(group, 1) * _SCALES[word], 0
        else:
            group += _VALUES.get(word, 0)
    decimals = "5" if match[3] else "".join(str(_VALUES[word]) for word in (match[2] or "").split())
    return f"{total + group}.{decimals}".rstrip(".")
