"""This module gives the text that a spreadsheet shows for a cell's value under its number format."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_NUMBER_PART = re.compile(rf"{_LITERAL}|[#0,]*[#0](?:\.[#0]*)?(?:E[+-]0+)?|.", re.DOTALL)
_DATE_PART = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|\.0+|.", re.DOTALL | re.IGNORECASE)
# Each computer shows these dates in its own order, so they are written in the one that cannot be misread.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def cell_text(value: Any, number_format: str) -> str:
    """Returns the cell's text. A number under a format that is not understood is given in full."""
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    sections = re.findall(rf"(?:^|;)((?:{_LITERAL}|[^;])*)", number_format)
    if isinstance(value, int | float):
        return _number(value, sections)
    if isinstance(value, datetime.timedelta):
        seconds = round(abs(value.total_seconds()))
        shown = f"{seconds // 3600}:{seconds // 60 % 60:02}" + (f":{seconds % 60:02}" if "s" in sections[0] else "")
        return "-" * (value.days < 0) + shown
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    return _date(value, _LOCAL_DATES.get(number_format, sections[0]))


def _literal(part: str) -> str:
    """Returns what a part of a format prints that stands for no digit. Colours and padding print nothing."""
    if part.startswith("[$"):
        return part[2:-1].partition("-")[0]
    return {'"': part[1:-1], "\\": part[1:], "_": "", "*": "", "[": ""}.get(part[0], part)


def _number(value: float, sections: list[str]) -> str:
    # A spreadsheet keeps 15 digits, so 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    parts = _NUMBER_PART.findall(sections[index])
    digits = [part for part in parts if part[0] in "#0," and part != ","]
    if not digits or any(part in ("?", "/", "@", ",") or part[:2] in ("[<", "[>", "[=") for part in parts):
        return format(number, "f")
    size = _EXACT.multiply(number.copy_abs(), 100 ** parts.count("%"))
    if len(digits) == 1:
        shown = [_digits(size, digits[0])]
    elif size == int(size) and set("".join(digits)) <= {"0", "#"}:
        # Telephone numbers and postcodes have their digits in groups, which are filled from the right.
        rest = str(int(size)).zfill("".join(digits).count("0"))
        shown = []
        for group in reversed(digits[1:]):
            shown.insert(0, rest[-len(group) :])
            rest = rest[: -len(group)]
        shown.insert(0, rest)
    else:
        return format(number, "f")
    text = "".join(shown.pop(0) if part in digits else _literal(part) for part in parts)
    return ("-" * (value < 0 and index == 0) + text).strip()


def _digits(size: Decimal, pattern: str) -> str:
    pattern, _, exponent = pattern.partition("E")
    whole, point, fraction = pattern.partition(".")
    if exponent:
        mantissa, _, power = f"{float(size):.{len(fraction)}E}".partition("E")
        return f"{mantissa}E{int(power):+0{len(exponent)}}"
    before, _, after = format(_EXACT.quantize(size, Decimal(1).scaleb(-len(fraction))), "f").partition(".")
    before = (f"{int(before):,}" if "," in whole else before).lstrip("0").zfill(whole.count("0"))
    return before + point + after.rstrip("0").ljust(fraction.count("0"), "0")


def _date(value: datetime.datetime, pattern: str) -> str:
    parts = _DATE_PART.findall(pattern)
    codes = [part.lower() for part in parts]
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    text = ""
    for at, (part, code) in enumerate(zip(parts, codes, strict=True)):
        if code in names:
            text += value.strftime(names[code])
        elif code.startswith(".0"):
            text += f".{value.microsecond:06}"[: len(code)]
        elif code[0] in numbers:
            before = [other[0] for other in codes[:at] if other[0] in "ymdhs"][-1:]
            after = [other[0] for other in codes[at + 1 :] if other[0] in "ymdhs"][:1]
            minutes = code[0] == "m" and (before == ["h"] or after == ["s"])
            text += str(value.minute if minutes else numbers[code[0]]).zfill(min(len(code), 2))
        else:
            text += str(value.year) if code[0] == "y" else _literal(part)
    return text
