"""Reading data files, and the shapes that their rows come in."""
