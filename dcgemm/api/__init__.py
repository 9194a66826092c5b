"""The public functions. Each checks its arguments, states an operation and runs it in a job."""
