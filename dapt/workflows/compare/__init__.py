"""`dapt compare`: pretraining variants, ranked by their fine-tuned scores."""
