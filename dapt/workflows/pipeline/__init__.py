"""`dapt pipeline`: data commands and recipes, as the stages of one file."""
