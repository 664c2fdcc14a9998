"""What every importer builds: values, short forms of operators on them, and the final graph."""
