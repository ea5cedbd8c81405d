"""From what users name to records: which files, their rows, and what each field means."""
