"""Tell where a completion runs into its prompt with no space between them."""

from __future__ import annotations

import re
import unicodedata

# How Unicode's names begin for the scripts that put no space between words.
_UNSPACED = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "BOPOMOFO", "HALFWIDTH", "FULLWIDTH", "YI "),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI ", "NEW TAI", "JAVANESE", "BALINESE"),
)
_LONGEST_WORD = 32  # a longer run of letters is data, such as DNA or a hash
_OPENING = '"“‘«([¿¡'
_CLOSING = '.,:;!?…"”»)]%'
_IN_A_NUMBER = re.compile(r"\d[.,:]\d")


def lacks_space(prompt: str, completion: str) -> bool:
    """Tell whether `data.add_space` adds one: before a word after a word or a clause's end."""
    if not (prompt and completion[:1].isalnum()):
        return False
    last, first = prompt[-1], completion[0]
    if not (_in_words(last) or last in _CLOSING) or _IN_A_NUMBER.match(prompt[-2:] + first):
        return False
    opens_a_quote = last == '"' and not prompt[-2:-1].strip()
    return not (opens_a_quote or _uses_script(prompt[-2:] + first, _UNSPACED))


def words_run_together(prompt: str, completion: str) -> tuple[str, str] | None:
    """Find the prompt's last word and the completion's first, if they touch and look like prose.

    This is narrower than `lacks_space`, since code and numbers rightly go on without a space.
    """
    if not (prompt and completion[:1].isalnum() and _in_words(prompt[-1])):
        return None
    last = prompt[-_LONGEST_WORD - 1 :].split()[-1]
    first = completion[: _LONGEST_WORD + 1].split()[0]
    if max(len(last), len(first)) > _LONGEST_WORD or (last[-1] + first[0]).isdigit():
        return None
    last, first = last.lstrip(_OPENING), first.rstrip(_CLOSING)
    plain = all(_in_words(char) or char in "'’-" for char in last + first)
    # Korean has spaces, but its particles and endings join the word before them.
    if not plain or _uses_script(last + first, (*_UNSPACED, "HANGUL")):
        return None
    return last, first


def _in_words(char: str) -> bool:
    """Accept a letter, a digit, or a mark such as an accent or a Devanagari vowel."""
    return unicodedata.category(char)[0] in "LNM"


def _uses_script(text: str, scripts: tuple[str, ...]) -> bool:
    return any(unicodedata.name(char, "").startswith(scripts) for char in text)
