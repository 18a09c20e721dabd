"""The most that any reader takes. docs/formats.md states these."""

MAX_FILE_BYTES = 2**30
MAX_WORKBOOK_BYTES = 2**26  # Once unpacked. A sheet is far slower to read than text.
MAX_ROW_CHARACTERS = 2**22
MAX_NESTING = 32
