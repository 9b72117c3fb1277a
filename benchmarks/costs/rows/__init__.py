"""A file for each kind of measurement. Each prints its figures, and says which of its targets were met."""
