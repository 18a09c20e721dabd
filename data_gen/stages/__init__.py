"""CRISP's recipe, from norms to training data. docs/data.md is the manual.

`pipeline` runs the stages, and each kind of record is made in the file of its name. `sources` reads
the input, `plan` foresees the calls, `resume` guards a workdir, and `card` describes the result.
`recipes` lists what `paper` does in another way.
"""
