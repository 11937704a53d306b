"""The sections of the report, as data that the page lays out."""
