"""The layout of the table that the op `handles` gives: an array of `tr_handle_entry`, as treadle.h declares it."""

SLOTS = 1 << 18  # An ID is a generation times this, plus its slot.
ID, KIND, RECORD, TANGENTS = 0, 4, 8, 16  # byte offsets in an entry
ENTRY_SIZE = 40
MAX_RECORD_SIZE = 4096  # This many zeros follow the last entry.
