"""A synthetic study, written in the file formats of an Enobio recording setup."""
