"""Guard inside the libraries and servers that run models."""
