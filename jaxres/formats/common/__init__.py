"""What several frameworks' readers and translators share."""
