"""Requirements: from formula text to predicates and a monitor table."""
