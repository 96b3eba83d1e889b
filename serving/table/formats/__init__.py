"""One reader for each format of table. Each is a `Source`."""
