"""Cloud TPU jobs. It needs gcloud and Python 3.9 alone, since it runs before any install."""
