"""The algorithms, each with its problem, planner, tasks and stage."""
