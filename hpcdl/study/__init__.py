"""Cross-validation, and using what was trained: evaluation, prediction and reports."""
