"""A workbook's cell as its writer saw it. openpyxl gives the value and the format apart."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

# Quoted or escaped text, a currency with its locale, a bare sign; then padding, and a colour.
_LITERAL = r'"([^"]*)"|\\(.)|\[\$([^]-]*)(?:-[^]]*)?\]|([ $¢-¥₠-₿])|[_*].|\[[A-Za-z]+\]'
# What follows a semicolon is for other signs.
_FORMAT = re.compile(
    rf"(?P<before>(?:{_LITERAL})*)(?P<commas>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?"
    rf"(?P<percent>%?)(?P<after>(?:{_LITERAL})*)(?:;.*)?"
)


def displayed(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return _formatted(value, cell.number_format)
    # Excel writes a control character as its code, which openpyxl passes on.
    text = re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), str(value))
    return re.sub("\r\n?", "\n", text)


def _formatted(value: float, number_format: str) -> str:
    """7 is 007 in the format 000, and $7.00 in the format "$"0.00."""
    if not (match := _FORMAT.fullmatch(number_format)):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    style = match.groupdict("")
    places, percent = len(style["decimals"]), style["percent"]
    width = len(style["digits"]) + (places and places + 1)
    number = Decimal(str(abs(value))) * (100 if percent else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{number:0{width}{style['commas'][1:2]}.{places}f}{percent}"
    before, after = (re.sub(_LITERAL, r"\1\2\3\4", style[side]) for side in ("before", "after"))
    return "-" * (value < 0) + f"{before}{digits}{after}".strip()
