"""Escaping of untrusted text for terminals and spreadsheets."""

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character except newline with its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in text
    )


def escape_spreadsheet_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate the CSV field `text` as a formula."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text
