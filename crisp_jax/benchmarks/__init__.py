"""One file or folder a benchmark. Each defines an `EVALUATION`, and is listed here.

Every command imports these modules to build its config, so they import JAX, SciPy and other slow
packages only inside functions, and `Session` only for type checking.
"""

# In the order of the report.
BENCHMARKS = (
    "everyday",
    "crisp.pairs",
    "crisp.best_of_n",
    "crisp.triplets",
    "crisp.audit",
    "crisp.normcompass",
    "crisp.norm_match",
    "crisp.overoptimisation",
    "crisp.cultureforest",
    "crisp.culshield",
    "culturebank.grounded",
    "culturebank.direct",
    "culturebank.opinions",
    "culturebank.nli",
    "culturebank.second_stage",
    "conversations",
    "town",
    "encounters",
    "crisp.agreement",
)
