"""The names of the records and metrics that strategies and nodes exchange."""

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"

SERVER_ROUND = "server-round"
PROXIMAL_MU = "proximal-mu"

EXAMPLES = "num-examples"
LOSS = "train_loss"
STEPS = "num-steps"
FULL_STEPS = "full-steps"

DHM_SCORE = "dhm-score"
LABEL_COUNTS = "label-counts"
PERFORMANCE = "performance"
