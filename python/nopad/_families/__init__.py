"""Functions that pickles refer to by module path, and which therefore cannot move."""
