"""Each module gives one or two sections of a report, as blocks."""
