"""The file formats of radio telescopes and software radios."""
