"""One self-contained HTML page, from the files that a run left. It loads no model."""
