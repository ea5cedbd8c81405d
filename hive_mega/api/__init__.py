"""Training, preprocessing and evaluation as functions. The commands are shells over them."""
