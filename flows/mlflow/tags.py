"""The tags that recause keeps in MLflow. Their names are part of the stored format."""

# On a registered model. PostgreSQL holds 5,000 characters in each.
SERVING_TAG = "recause.serving"
LAST_RUN_TAG = "recause.last_run"
TEST_READS_TAG = "recause.looks"
EXPERIMENT_RESULT_TAG = "recause.experiment.result"

# On a version.
RECIPE_TAG = "recause.recipe"
REFRESH_TAG = "recause.refresh_of"
BROKEN_TAG = "recause.broken"
HISTORY_TAG = "recause.history"
FINGERPRINT_TAG = "recause.fingerprint"
DATA_TAG = "recause.data"
READ_TAG = "recause.read_at"

# On the run that shows an A/B test's result.
EXPERIMENT_TAG = "recause.experiment"
