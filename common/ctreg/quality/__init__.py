"""Quality assurance of a registration: its uncertainty, QA metrics, failure diagnosis and verdict."""
