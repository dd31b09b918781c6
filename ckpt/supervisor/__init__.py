"""The process that stays with a job: it launches or restores it, passes signals on, and takes its checkpoints."""
